"""Rows out of an export: SQLAlchemy reflects it and builds the queries, ADBC moves the rows."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import adbc_driver_manager as adbc
import adbc_driver_sqlite
import polars as pl
import sqlalchemy as sa

from traceql.readers.nsys.database import connect, export_tables, read_only_uri

ROWS_PER_READ = 250_000
_MOST_READS = 20_000  # a damaged row id must not make the scan endless
_IDS, _SAMPLED_ROWS = ("process", "thread", "device", "stream"), 200
ROWID = sa.literal_column("rowid", sa.Integer)
Query = sa.Select[*tuple[Any, ...]]
_BROKEN = (sa.exc.SQLAlchemyError, sqlite3.Error, UnicodeDecodeError)


class Export:
    def __init__(self, path: Path, engine: sa.Engine) -> None:
        self.names = export_tables(path)
        self.broken: set[str] = set()
        self._path = path
        self._engine = engine

    def table(self, name: str) -> sa.TableClause | None:
        """With whichever columns this version of nsys wrote."""
        if name not in self.names:
            return None
        try:
            columns = sa.inspect(self._engine).get_columns(name)
        except _BROKEN:
            self.broken.add(name)
            return None
        return sa.table(name, *(sa.column(column["name"]) for column in columns))

    def rows(self, name: str, *columns: str, where: sa.ColumnElement[bool] | None = None) -> list[tuple[Any, ...]]:
        """A few rows of metadata; none if the table or a column is missing."""
        table = self.table(name)
        if table is None or not all(column in table.c for column in columns):
            return []
        query = sa.select(*(table.c[column] for column in columns)).limit(100_000)
        return self._salvage(name, query if where is None else query.where(where))

    def scans(self, name: str, query: Query) -> list[Callable[[], pl.DataFrame]]:
        """Reads that together cover the table, to be run side by side."""
        last = self.last_row(name)
        if last is None or last > ROWS_PER_READ * _MOST_READS:
            return [partial(self._salvaged_frame, name, query, 0)]

        shared = self._shared_ids(name, query, last) if last > ROWS_PER_READ and query.whereclause is None else {}
        return [
            partial(self._read_batch, name, query, shared, first, min(first + ROWS_PER_READ - 1, last))
            for first in range(1, max(last, 1) + 1, ROWS_PER_READ)
        ]

    def _shared_ids(self, name: str, query: Query, last: int) -> dict[str, int]:
        """Those that have one value in a sample of the rows."""
        sample = self.read(name, query.where(ROWID.in_(range(1, last + 1, last // _SAMPLED_ROWS + 1))))
        values = {column: sample[column].unique().to_list() for column in _IDS if column in sample}
        return {column: found[0] for column, found in values.items() if len(found) == 1 and found[0] is not None}

    def _read_batch(self, name: str, query: Query, shared: dict[str, int], first: int, last: int) -> pl.DataFrame:
        """Comparing a cell costs far less than moving it. If a row differs after all, the table is read in full."""
        if ids := shared.copy():
            columns = query.selected_columns
            rest = query.with_only_columns(*(column for key, column in columns.items() if key not in ids))
            rows = self.read(name, rest.where(*(columns[key] == value for key, value in ids.items())), first, last)
            if rows.height == last - first + 1:
                return rows.with_columns(**{key: pl.lit(value, pl.Int64) for key, value in ids.items()})
            shared.clear()
        return self.read(name, query, first, last)

    def read(self, name: str, query: Query, first: int | None = None, last: int | None = None) -> pl.DataFrame:
        """All rows, or those with ids from `first` to `last`."""
        query = query if last is None else query.where(ROWID <= last)
        with suppress(adbc.Error, pl.exceptions.PolarsError):
            frame = self._through_adbc(query if first is None else query.where(ROWID >= first))
            for text in frame.select(pl.col(pl.String)):
                text.cast(pl.Binary).cast(pl.String)  # ADBC passes invalid UTF-8 on unchecked
            return frame.cast(_types(query))
        return self._salvaged_frame(name, query, first or 0)

    def _through_adbc(self, query: Query) -> pl.DataFrame:
        with (
            adbc_driver_sqlite.connect(read_only_uri(self._path)) as database,
            adbc.AdbcConnection(database) as connection,
            adbc.AdbcStatement(connection) as statement,
        ):
            # One batch: ADBC infers types from the first, and reads only that one without the GIL.
            statement.set_options(**{"adbc.sqlite.query.batch_rows": str(ROWS_PER_READ + 1)})
            statement.set_sql_query(self._sql(query))
            return pl.DataFrame(statement.execute_query()[0])

    def _sql(self, query: Query) -> str:
        return str(query.compile(self._engine, compile_kwargs={"literal_binds": True}))

    def last_row(self, name: str) -> int | None:
        try:
            with self._engine.connect() as connection:
                return connection.scalar(sa.select(sa.func.max(ROWID)).select_from(sa.table(name))) or 0
        except _BROKEN:
            return None

    def _salvage(self, name: str, query: Query, resume: int = 0) -> list[tuple[Any, ...]]:
        """Row by row, stepping over damaged pages in growing strides."""
        rows: list[tuple[Any, ...]] = []
        stride = 1
        with closing(connect(self._path)) as connection:
            while stride < 1 << 32:
                try:
                    for *row, rowid in connection.execute(self._sql(query.add_columns(ROWID).where(resume <= ROWID))):
                        if rowid >= resume:
                            rows.append(tuple(row))
                            resume, stride = rowid + 1, 1
                    break
                except (*_BROKEN, OverflowError, MemoryError):
                    self.broken.add(name)
                    resume, stride = resume + stride, stride * 2
        return rows

    def _salvaged_frame(self, name: str, query: Query, first: int) -> pl.DataFrame:
        """A damaged cell can hold any type."""
        typed = (sa.cast(column, column.type) for column in query.selected_columns)
        rows = self._salvage(name, query.with_only_columns(*typed), first)
        return pl.DataFrame(rows, schema=_types(query), orient="row", strict=False)


def _types(query: Query) -> pl.Schema:
    columns = query.selected_columns.items()
    types = {sa.Text: pl.String(), sa.Float: pl.Float64()}
    return pl.Schema({name: types.get(type(column.type), pl.Int64()) for name, column in columns})


def select(table: sa.TableClause, integers: dict[str, str], texts: tuple[str, ...] = ()) -> Query:
    """The columns that exist, under new names. A CAST of each integer would slow a scan by a tenth."""
    columns = [sa.type_coerce(table.c[old], sa.Integer).label(new) for new, old in integers.items() if old in table.c]
    strings = [sa.cast(table.c[name], sa.Text).label(name) for name in texts if name in table.c]
    return sa.select(*columns, *strings).select_from(table)


@contextmanager
def open_export(path: Path) -> Iterator[Export]:
    engine = sa.create_engine("sqlite://", creator=lambda: connect(path), poolclass=sa.StaticPool)
    try:
        yield Export(path, engine)
    finally:
        engine.dispose()

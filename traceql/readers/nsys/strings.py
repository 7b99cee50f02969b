"""An export's string table. It also holds the program's output, so only the ids that events use are read."""

from collections.abc import Iterable

import polars as pl

from traceql.readers.nsys.tables import Export, select

_IDS_PER_QUERY = 20_000


class Strings:
    def __init__(self, export: Export, frames: Iterable[pl.DataFrame]) -> None:
        used = [frame["name_id"].unique().drop_nulls() for frame in frames if "name_id" in frame]
        ids = pl.concat(used).unique().sort().to_list() if used else []
        parts = [pl.DataFrame(schema={"id": pl.Int64, "value": pl.String})]
        table = export.table("StringIds")
        if table is not None and "id" in table.c and "value" in table.c:
            query = select(table, {"id": "id"}, ("value",))
            for first in range(0, len(ids), _IDS_PER_QUERY):
                parts.append(
                    export.read("StringIds", query.where(table.c["id"].in_(ids[first : first + _IDS_PER_QUERY])))
                )
        self._table = pl.concat(parts).drop_nulls("id").unique("id").sort("id")
        if self._table.height < len(ids):
            export.broken.add("StringIds")

    def of(self, ids: pl.Series, *, unknown: str | None = None, without: str = "") -> pl.Series:
        """The categorical strings for `ids`, less what the pattern `without` matches."""
        values = self._table["value"].str.replace(without, "") if without else self._table["value"]
        default = pl.lit(unknown, pl.String).cast(pl.Categorical)
        known = self._table["id"].cast(ids.dtype)
        lookup = pl.col(ids.name).replace_strict(known, values.cast(pl.Categorical), default=default)
        return ids.to_frame().lazy().select(lookup).collect().to_series().rechunk()

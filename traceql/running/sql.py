"""Polars SQL over every frame and table."""

import re
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches

import polars as pl

from traceql.analysis.tables import FIRST_RELEASE, TABLES, columns_of, rows_of, together
from traceql.analysis.trace import Analysis
from traceql.model.errors import UsageError
from traceql.model.wording import shorten
from traceql.running.sql_dialect import advice_for, code_of, prepared

_STAR = re.compile(r"(\bselect(\s+(distinct|all))?|[,.])\s*\*|\bcolumns\s*\(|^\s*(table|from)\b", re.IGNORECASE)


def tables_of(analyses: Iterable[Analysis], names: list[str], *, plain: bool = False) -> dict[str, pl.DataFrame]:
    """Each table over all the traces, each of which is visited once."""
    for name in names:
        columns_of(name)
    parts = [
        ({name: rows_of(one, name, plain=plain) for name in names}, one.meta.rank, one.recording.path)
        for one in analyses
    ]
    return {name: together(name, ((rows[name], *origin) for rows, *origin in parts), plain=plain) for name in names}  # type: ignore[misc]


def run_sql(analyses: Iterable[Analysis], sql: str) -> pl.DataFrame:
    """Only the tables that the query mentions are computed.

    A new column can make an old query ambiguous, or take the place of one of its aliases. So a query that the first
    release's columns can answer gets that answer, and `*` adds the newer columns only where it changes no row.
    """
    words = set(re.findall(r"\w+", code_of(sql).lower()))
    if words == {"show", "tables"}:
        return pl.DataFrame({"name": list(TABLES)})
    statement, names = prepared(sql), [name for name in TABLES if name in words]
    old_names = [name for name in names if TABLES[name].since == FIRST_RELEASE]
    newer = {
        column for name in names for column, declared in TABLES[name].columns.items() if declared.since != FIRST_RELEASE
    }
    has_star = bool(_STAR.search(code_of(sql)))
    if not has_star and old_names == names and not newer & words:
        return _execute(statement, tables_of(analyses, names, plain=True), names)
    tables, old_result = tables_of(analyses, names), None
    with suppress(UsageError):
        old_tables = {
            name: tables[name].drop(set(TABLES[name].columns) - set(columns_of(name, plain=True))) for name in old_names
        }
        old_result = _execute(statement, old_tables, names)
    if old_result is None:
        return _execute(statement, tables, names)
    with suppress(UsageError):
        if has_star and (result := _execute(statement, tables, names)).height == old_result.height:
            return (
                result.select(*old_result.columns, pl.exclude(old_result.columns))
                if set(old_result.columns) <= set(result.columns)
                else old_result
            )
    return old_result


def _execute(statement: str, tables: dict[str, pl.DataFrame], names: list[str]) -> pl.DataFrame:
    try:
        return pl.SQLContext(tables).execute(statement, eager=True)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise UsageError(_explained(error, statement, names)) from None


def _nearest(name: str, known: Iterable[str]) -> str:
    near = get_close_matches(name.lower(), list(known), 3, 0.6)
    return f"the nearest {'are' if near[1:] else 'is'} {', '.join(near)}; " if near else ""


def _explained(error: BaseException, statement: str, names: list[str]) -> str:
    said = shorten(str(error).strip().partition("\n")[0].partition("; valid columns")[0].rstrip("."), 200)
    quoted = re.search(r"""["'`]([^"'`]+)["'`]""", said)
    if advice := advice_for(statement, said):
        return f"The query failed ({said}); {advice}."
    if re.search(r"relation .* not found|no table", said):
        return (
            f"The query failed ({said}); {_nearest(quoted[1], TABLES) if quoted else ''}the tables "
            f"are {', '.join(TABLES)}."
        )
    if names and (isinstance(error, pl.exceptions.ColumnNotFoundError) or "column" in said.lower()):
        known = dict.fromkeys(column for name in names for column in TABLES[name].columns)
        columns = "; ".join(f"{name} has {', '.join(TABLES[name].columns)}" for name in names)
        return (
            f"The query failed ({said}); "
            f"{_nearest(quoted[1], known) if quoted and quoted[1] not in known else ''}{columns}."
        )
    return f"The query failed ({said}); it must be Polars SQL, such as: select * from kernels limit 5."

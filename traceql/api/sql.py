"""`traceql.query`: Polars SQL over every frame and table."""

import re
from collections.abc import Iterable

import polars as pl

from traceql.analysis.tables import TABLES, collective_runs, collective_totals
from traceql.analysis.trace import Analysis
from traceql.api.inspection import Inspection, Sources, each_trace
from traceql.api.trace import analysis_of
from traceql.model.errors import UsageError
from traceql.model.frames import FRAMES
from traceql.model.wording import shorten, valid_unicode

TABLE_NAMES = (*FRAMES, "steps", *TABLES)


def _table(analysis: Analysis, name: str) -> pl.DataFrame:
    if name not in TABLE_NAMES:
        raise UsageError(f"There is no table {name!r}; choose from {', '.join(TABLE_NAMES)}.")
    if name == "collectives":  # totalled once every rank's runs are together
        return collective_runs(analysis)
    if name in FRAMES:
        return analysis.with_steps(name)
    return analysis.steps if name == "steps" else TABLES[name](analysis)


def tables_of(analyses: Iterable[Analysis], names: list[str], *, several: bool) -> dict[str, pl.DataFrame]:
    """Each table over all the traces; with `several`, rows say their `rank` and `path`."""
    parts: dict[str, list[pl.DataFrame]] = {name: [] for name in names}
    for analysis in analyses:
        origin = {"rank": pl.lit(analysis.meta.rank, pl.Int64), "path": pl.lit(valid_unicode(analysis.recording.path))}
        for name in names:
            parts[name].append(_table(analysis, name).with_columns(**(origin if several else {})))
    tables = {name: pl.concat(frames, how="vertical_relaxed") for name, frames in parts.items()}
    return {name: collective_totals(rows) if name == "collectives" else rows for name, rows in tables.items()}


def query(source: Sources | Inspection, sql: str, *, step: str | None = None, cache: bool = True) -> pl.DataFrame:
    """Run Polars SQL over a trace's frames, `steps` and the derived tables. Several traces add `rank` and `path`."""
    if isinstance(source, Inspection):
        return run_sql(source._analyses(), sql, several=len(source.traces) > 1)
    traces = each_trace(source)
    return run_sql((analysis_of(one, step, cache=cache) for one in traces), sql, several=len(traces) > 1)


def run_sql(analyses: Iterable[Analysis], sql: str, *, several: bool) -> pl.DataFrame:
    """Only the tables that the query mentions are computed."""
    words = set(re.findall(r"\w+", sql.lower()))
    if words == {"show", "tables"}:
        return pl.DataFrame({"name": TABLE_NAMES})
    tables = tables_of(analyses, [name for name in TABLE_NAMES if name in words], several=several)
    try:
        return pl.SQLContext(tables).execute(sql.strip().rstrip(";"), eager=True)
    except (pl.exceptions.PolarsError, OSError) as error:
        raise UsageError(_explained(error, tables)) from None


def _explained(error: Exception, tables: dict[str, pl.DataFrame]) -> str:
    said = shorten(str(error).strip().partition("\n")[0].partition("; valid columns")[0].rstrip("."), 200)
    if re.search(r"relation .* not found|no table", said):
        return f"The query failed ({said}); the tables are {', '.join(TABLE_NAMES)}."
    if tables and (isinstance(error, pl.exceptions.ColumnNotFoundError) or "column" in said.lower()):
        columns = "; ".join(f"{name} has {', '.join(table.columns)}" for name, table in tables.items())
        return f"The query failed ({said}); {columns}."
    return f"The query failed ({said}); it must be Polars SQL, such as: select * from kernels limit 5."

"""GPU idle time: `queued` once the next record had been handed over, and `starved` until then."""

import polars as pl

from traceql.analysis.intervals import END, START
from traceql.analysis.limits import LAUNCH_LATENCY_US
from traceql.analysis.tree.activity import IS_COPY, Activity

_FOREVER = 2**62
HANDED = pl.col("handed_ns")


def find_gaps(activity: Activity, busy: pl.DataFrame, records: pl.Expr | None = None) -> pl.DataFrame:
    """All time outside `busy`, the union of `records`. A gap is queued from `handed_ns`; null if that is unknown."""
    gpu = (
        activity.gpu.select(START, END, "kind", "launch", "launch_ns")
        if records is None
        else activity.gpu.filter(records)
    )
    gpu = gpu.drop_nulls("end_ns") if gpu["end_ns"].has_nulls() else gpu
    returned = pl.lit(activity.of_launch("end_ns", gpu))
    handed = pl.when(IS_COPY & (returned >= END)).then("launch_ns").otherwise(returned)
    gpu = gpu.select(START, handed_ns=handed + round(LAUNCH_LATENCY_US(activity.limits) * 1000))
    gpu = gpu if gpu["start_ns"].is_sorted() else gpu.sort(START)
    ending = gpu["handed_ns"].gather(gpu["start_ns"].search_sorted(busy["start_ns"], "left"))
    last = pl.Series([_FOREVER])  # nothing ends the last gap, so nothing was handed over in it
    gaps = pl.DataFrame(
        {
            "start_ns": pl.concat([-last, busy["end_ns"].rename("")]),
            "end_ns": pl.concat([busy["start_ns"].rename(""), last]),
            "handed_ns": pl.concat([ending.rename(""), last]),
        }
    )
    return gaps.with_columns(HANDED.clip(START, END))


def starved(gaps: pl.DataFrame) -> pl.DataFrame:
    return gaps.lazy().filter(HANDED > START).select(START, end_ns=HANDED).collect()


def queued(gaps: pl.DataFrame) -> pl.DataFrame:
    return gaps.lazy().filter(HANDED < END).select(start_ns=HANDED, end_ns=END).collect()

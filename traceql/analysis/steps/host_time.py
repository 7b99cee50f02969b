"""What the host was doing while the GPU had nothing to do."""

import polars as pl

from traceql.analysis import intervals
from traceql.analysis.tree.activity import KIND
from traceql.analysis.intervals import END, LENGTH, START
from traceql.analysis.steps.phases import on_threads
from traceql.analysis.steps.process import Process
from traceql.model.names import Named
from traceql.vocabulary import host

_SAMPLES = 1000
_LONG_PAUSE_NS = 100_000_000
_RETURN_LAG_NS = 50_000  # a blocking call returns about when the GPU finishes; the two clocks differ by this much


def gpu_gaps(process: Process, device: int | None, windows: pl.DataFrame) -> pl.DataFrame:
    """The set of times in the windows at which a device had no record."""
    busy = process.activity.busy_by_device.get(device, intervals.EMPTY)
    return intervals.subtract(intervals.union(windows), busy)


def doing_at(process: Process, times: pl.Series) -> pl.DataFrame:
    """For each time, the innermost `range`, `operator`, `python` call and `api_call` on a foreground thread."""
    frames = {
        name: on_threads(process.activity.frames[name], process.threads) for name in ("ranges", "ops", "api_calls")
    }
    ranges = frames["ranges"]
    if process.markers and not process.markers.inferred:
        ranges = ranges.filter(~pl.col("name").is_in(process.markers.ranges["name"].unique().implode()))
    sources = {
        "range": ranges,
        "operator": frames["ops"].filter(KIND == "operator"),
        "python": frames["ops"].filter(KIND == "python"),
        "api_call": frames["api_calls"],
    }
    ordered = times.sort()

    def name_at(rows: pl.DataFrame) -> pl.Series:
        # Few rows hold any of the times, and only those need sorting.
        holds = ordered.search_sorted(rows["start_ns"], "left") < ordered.search_sorted(rows["end_ns"], "left")
        return intervals.innermost(rows.select("name", START, END).filter(holds), times)["name"].cast(pl.String)

    return pl.DataFrame({column: name_at(rows) for column, rows in sources.items()})


def occupations(process: Process, gaps: pl.DataFrame) -> list[tuple[str, float]]:
    """What filled the gaps, with its share of them, from evenly spaced samples; the largest first."""
    total = gaps.select(LENGTH.cum_sum()).to_series()
    if total.is_empty():
        return []
    offsets = ((pl.int_range(_SAMPLES, eager=True) + 0.5) * (total[-1] / _SAMPLES)).cast(pl.Int64)
    index = total.search_sorted(offsets, "right")
    doing = doing_at(process, gaps["end_ns"].gather(index) - (total.gather(index) - offsets))
    broad = doing.select(pl.coalesce("range", "operator", "python", "api_call")).to_series()
    doing = doing.with_columns(name=broad, inner=pl.coalesce("api_call", "operator", "python"))
    # Name the call inside a range too, where that one call fills most of the range's share.
    tells_more = (pl.col("inner") != pl.col("name")) & (pl.len().over("name", "inner") > pl.len().over("name") / 2)
    names = doing.select(name=pl.when(tells_more).then(pl.format("{} in {}", "inner", "name")).otherwise("name"))
    names = names.drop_nulls()
    counts = names["name"].value_counts().sort("count", "name", descending=[True, False])
    return [(name, count / _SAMPLES) for name, count in counts.rows()]


def after_blocking(process: Process, gaps: pl.DataFrame) -> pl.DataFrame:
    """The gaps that began with the host blocked on the GPU, or that it spent so.

    `operator` is what blocked, else the call; `waiting` says that it was still blocked halfway through the gap.
    """
    calls = on_threads(process.activity.api_calls.matching(host.BLOCKING_CALL), process.threads)
    calls = calls.select("name", START, end_ns=END + _RETURN_LAG_NS)
    at_start = intervals.innermost(calls, gaps["start_ns"])
    halfway = intervals.innermost(calls, gaps.select(START + LENGTH // 2).to_series())
    stalls = gaps.with_columns(
        call=halfway["name"].fill_null(at_start["name"]),
        call_ns=halfway["start_ns"].fill_null(at_start["start_ns"]),
        waiting=halfway["name"].is_not_null(),
    ).drop_nulls("call")
    # Queueing ahead wins back at most the time spent blocked, so a far longer pause has another cause.
    is_explained = (LENGTH < _LONG_PAUSE_NS) | (LENGTH < 20 * (START - pl.col("call_ns")))
    stalls = stalls.filter(pl.col("waiting") | is_explained)
    operators = Named(on_threads(process.activity.frames["ops"], process.threads)).matching("^aten::")
    operator = intervals.innermost(intervals.outermost(operators), stalls["call_ns"])["name"]
    return stalls.select(START, END, "waiting", operator=pl.coalesce(operator, "call").cast(pl.String))

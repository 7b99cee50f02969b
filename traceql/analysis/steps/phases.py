"""What the host was doing, where that has a name: sleep, wake, weight sync, data loading."""

import polars as pl

from traceql.analysis import intervals
from traceql.analysis.tree.activity import Activity
from traceql.analysis.intervals import END, START
from traceql.analysis.lexicon import any_of
from traceql.model.names import Named
from traceql.vocabulary import host

PHASE = pl.col("phase")
NAMED_PHASES = ("sleep", "wake", "offload", "weight_sync", "data")
OFFLOAD_PHASES = ["sleep", "wake", "offload", "cpu_optimizer"]


def foreground_threads(activity: Activity, marker_tid: int | None) -> list[int] | None:
    """The marker's thread and those that launch a fair share, such as autograd's. None means all."""
    launches = activity.launch_calls["tid"].value_counts()
    threads: list[int] = launches.filter(pl.col("count") >= pl.col("count").sum() / 10)["tid"].to_list()
    return (threads if marker_tid is None else [marker_tid, *threads]) or None


def on_threads(rows: pl.DataFrame, threads: list[int] | None) -> pl.DataFrame:
    return rows if threads is None else rows.filter(pl.col("tid").is_in(threads))


def find_phases(activity: Activity, threads: list[int] | None) -> pl.DataFrame:
    """Rows of `phase`, `name`, `start_ns` and `end_ns`."""
    patterns = {phase: activity.lexicon.pattern(phase) for phase in NAMED_PHASES}
    named = Named(on_threads(activity.annotations(any_of(patterns.values()), unless=host.PAUSE), threads))
    found = {phase: named.matching(pattern) for phase, pattern in patterns.items()}
    if found["wake"].is_empty() and found["sleep"].height:
        # A range called "sleep" is often a plain pause. With no wake to answer it, it must be seen to move memory.
        moves = activity.api_calls.matching(any_of((host.COPY_CALL, host.UNMAP_CALL)))["start_ns"]
        moves = pl.concat([moves, activity.frames["copies"]["start_ns"]])
        is_plain = pl.col("name").cast(pl.String).str.contains(r"(?i)(^|\W)sleep( ##)?$")
        found["sleep"] = found["sleep"].filter(~is_plain | (intervals.count_in(moves, found["sleep"].fill_null(0)) > 0))
    found["cpu_optimizer"] = on_threads(_optimizers_on_cpu(activity), threads)
    rows = (rows.select("name", START, END, phase=pl.lit(phase)) for phase, rows in found.items())
    return pl.concat(rows).drop_nulls()


def _optimizers_on_cpu(activity: Activity) -> pl.DataFrame:
    """Optimizer steps that launch nothing, in a process that does launch."""
    steps = activity.annotations(host.OPTIMIZER_STEP).drop_nulls()
    if activity.launch_calls.is_empty() or activity.frames["kernels"].is_empty():
        return steps.clear()
    launches = intervals.count_in(activity.launch_calls["start_ns"], steps) if steps.height else pl.lit(1)
    return pl.concat([steps.filter(launches == 0), activity.annotations(host.CPU_OPTIMIZER)])


def phase_set(phases: pl.DataFrame, wanted: list[str]) -> pl.DataFrame:
    """When one of the wanted phases was the innermost. Data loading ranks below the others, so it hides none."""
    if not phases["phase"].is_in(wanted).any():
        return intervals.EMPTY
    phases = phases.filter(PHASE != "data")
    edges = pl.concat([phases["start_ns"], phases["end_ns"]]).unique().sort()
    pieces = pl.DataFrame({"start_ns": edges, "end_ns": edges.shift(-1)})
    return intervals.union(pieces.filter(intervals.innermost(phases, edges)["phase"].is_in(wanted)))


def remapping_calls(activity: Activity, windows: pl.DataFrame, threads: list[int] | None) -> pl.DataFrame:
    """Pinning and virtual-memory calls in windows that both unmap and map: sleep and wake without a range."""
    unmaps, maps = (activity.api_calls.matching(pattern) for pattern in (host.UNMAP_CALL, host.MAP_CALL))
    if unmaps.is_empty() or maps.is_empty():
        return intervals.EMPTY
    unmapping, mapping = (intervals.count_in(calls["start_ns"], windows) > 0 for calls in (unmaps, maps))
    threads = threads and [*threads, *unmaps["tid"].unique(), *maps["tid"].unique()]
    calls = on_threads(activity.api_calls.matching(host.PIN_OR_MAP_CALL), threads)
    return intervals.intersect(intervals.union(calls), intervals.union(windows.filter(unmapping & mapping)))

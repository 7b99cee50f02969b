"""From passes on the host to steps that tile the timeline."""

import polars as pl

from traceql.analysis import intervals
from traceql.analysis.tree.activity import IS_LAUNCHED_WORK, Activity
from traceql.analysis.intervals import END, LENGTH, START
from traceql.analysis.steps.markers import Markers
from traceql.model.settings import Thresholds
from traceql.vocabulary import host

IDLE, DURATION = pl.col("idle"), pl.col("duration_ns")
STEP_COLUMNS = {
    "pid": (pl.Int64, "Host process"),
    "step": (pl.Int64, "Position from 0"),
    "name": (pl.String, "The marker's name"),
    "start_ns": (pl.Int64, "Where the step before ended"),
    "end_ns": (pl.Int64, "The later of the next marker and the end of the work that it launched"),
    "duration_ns": (pl.Int64, "`end_ns` - `start_ns`"),
    "host_start_ns": (pl.Int64, "Where its pass began on the host"),
    "host_ns": (pl.Int64, "From marker to marker"),
    "idle": (pl.Boolean, "It did no work"),
    "warmup": (pl.Boolean, "One of the slow steps that open the capture"),
    "outlier": (pl.Boolean, "A later working step far from the median"),
    "lost": (pl.Boolean, "It launched kernels and the capture has none of them"),
    "launches": (pl.Int64, "Kernel and graph launch calls"),
    "kernels": (pl.Int64, "Kernel and graph records from those calls"),
    "gpu_idle_ns": (pl.Int64, "Time with no GPU record"),
    "compute_ns": (pl.Int64, "Kernels, graphs, memsets and copies within a device"),
    "communication_ns": (pl.Int64, "Collectives and peer copies not hidden by compute"),
    "weight_sync_ns": (pl.Int64, "Pushing weights to an inference engine"),
    "offload_ns": (pl.Int64, "Sleep, wake, a CPU optimizer, and copies between host and device"),
    "data_ns": (pl.Int64, "Waiting for a batch"),
    "other_ns": (pl.Int64, "None of these"),
}


def conformed(steps: pl.DataFrame) -> pl.DataFrame:
    columns = (pl.col(name) if name in steps else pl.lit(None).alias(name) for name in STEP_COLUMNS)
    typed = {name: dtype for name, (dtype, _) in STEP_COLUMNS.items()}
    return steps.with_columns(columns).select(list(typed)).cast(pl.Schema(typed))


def host_passes(activity: Activity, markers: Markers, phases: pl.DataFrame, limits: Thresholds) -> pl.DataFrame:
    """The passes, with `idle` and `launches`."""
    passes = markers.passes.with_columns(pl.col("name").cast(pl.String), pause=False)
    if activity.api_calls.matching(host.UNMAP_CALL).height:  # sleep and wake often have no range, only these calls
        phases = intervals.union(phases, activity.api_calls.matching(host.PIN_OR_MAP_CALL))
    if markers.work_only:
        passes = _with_pauses(activity, markers, passes, phases, limits)
    passes = passes.with_columns(launches=intervals.count_in(activity.launches, passes))
    quiet = intervals.covered(activity.busy, passes) < limits.idle_gpu_share * LENGTH.clip(lower_bound=1)
    if markers.work is not None:
        idle = pl.lit(intervals.count_in(markers.work["start_ns"], passes) == 0)
        # With no work marker anywhere it may only have been renamed, so a busy GPU speaks for the pass.
        return passes.with_columns(idle=idle if markers.work.height else idle & (quiet | (pl.col("launches") == 0)))
    has_ground = activity.api_calls.frame.height > 0 or activity.has_ops("operator")
    passes = passes.with_columns(idle=quiet & (pl.col("launches") == 0) & has_ground)
    if passes["idle"].any():
        did_work = (
            (intervals.count_in(activity.launch_calls["start_ns"], passes) > 0)
            | (intervals.count_in(activity.model_ops["start_ns"], passes) > 0)
            | (intervals.covered(intervals.union(phases, activity.model_ops), passes) > 0)
        )
        passes = passes.with_columns(IDLE & ~did_work)
    return passes.with_columns(IDLE | pl.col("pause"))


def _with_pauses(
    activity: Activity, markers: Markers, passes: pl.DataFrame, phases: pl.DataFrame, limits: Thresholds
) -> pl.DataFrame:
    """Split off, as a pass of its own, a long stretch without work that runs up to the next work marker."""
    least = limits.idle_gap_ms * 1e6
    if not intervals.gaps(markers.ranges).select((least <= LENGTH).any()).item():
        return passes
    launches = activity.launch_calls.select(START, end_ns=START + 1)
    stretches = intervals.gaps(intervals.union(markers.ranges, activity.busy, launches, phases, activity.model_ops))
    stretches = stretches.filter(least <= LENGTH)
    stretches = stretches.with_columns(index=intervals.containing(passes, stretches["start_ns"]))
    longest = stretches.sort(LENGTH, START).group_by("index").agg(pause_start=START.last(), pause_ns=LENGTH.last())
    passes = passes.with_row_index().join(longest, on="index", how="left", maintain_order="left")
    pause_start, pause_ns = pl.col("pause_start"), pl.col("pause_ns")
    usual = (LENGTH - pause_ns.fill_null(0)).median()
    splits = (pause_ns >= limits.idle_gap_steps * usual) & (pause_ns >= 0.9 * (END - pause_start))
    working = passes.select("name", START, end_ns=pl.when(splits).then(pause_start).otherwise(END), pause=False)
    pauses = passes.filter(splits).select(name=pl.lit("(no work)"), start_ns=pause_start, end_ns=END, pause=True)
    return pl.concat([working, pauses]).sort(START, END)


def tile(activity: Activity, passes: pl.DataFrame, first_start: int | None) -> pl.DataFrame:
    """Stretch each pass to the end of the work that it launched, and start the next one there."""
    gpu = activity.gpu.select(END, "kind", step=intervals.containing(passes, activity.gpu["launch_ns"]))
    launched = gpu.lazy().filter(IS_LAUNCHED_WORK).group_by("step").agg(work_end=END.max(), kernels=pl.len()).collect()
    start = max(passes["start_ns"][0], first_start if first_start is not None else passes["start_ns"][0])
    end = pl.max_horizontal(END, "work_end", pl.lit(start)).cum_max()
    steps = passes.with_row_index("step").join(launched, on="step", how="left", maintain_order="left")
    steps = steps.with_columns(pl.col("kernels").fill_null(0))
    steps = steps.with_columns(lost=_lost(activity, steps))
    return steps.with_columns(host_start_ns=START, host_ns=LENGTH, start_ns=end.shift(1, fill_value=start), end_ns=end)


def _lost(activity: Activity, passes: pl.DataFrame) -> pl.Series:
    """Passes that launched kernels and have no record of any."""
    suspects = (passes["launches"] > 0) & (passes["kernels"] == 0)
    work = activity.gpu.lazy().filter(IS_LAUNCHED_WORK)
    if not suspects.any() or not passes["kernels"].sum():
        return suspects & False
    last_end, last_launch = work.select(END.max(), pl.col("launch_ns").max()).collect().row(0)
    unlinked = work.filter(pl.col("launch_ns").is_null()).select(START).collect()["start_ns"]
    first_launch = activity.launches.gather(
        activity.launches.search_sorted(passes["start_ns"], "left").clip(upper_bound=len(activity.launches) - 1)
    )
    # Work still queued behind the last record when the capture stopped was never run, rather than lost.
    still_queued = (first_launch > (last_launch or 0)) & (first_launch < (last_end or 0))
    return suspects & ~still_queued & (intervals.count_in(unlinked, passes) == 0)


def mark_unusual(steps: pl.DataFrame, ratio: float) -> pl.DataFrame:
    """Adds `warmup` and `outlier`: off the median by `ratio`, and by more than the run's own scatter explains."""
    working = pl.when(~IDLE).then(DURATION)
    median = working.median()
    far = ((working - median).abs() > 4.5 * (working - median).abs().median()) & (working.count() >= 3)
    slow, fast = far & (working > median * ratio), far & (working * ratio < median)
    warmup = slow & ((~slow).fill_null(False).cum_sum() == 0)
    return steps.with_columns(warmup=warmup.fill_null(False), outlier=((slow | fast) & ~warmup).fill_null(False))

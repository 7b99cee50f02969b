"""The passes of the loop on the host: which were idle, unrecorded or cut short, and what each served."""

import polars as pl

from traceql.analysis.steps.columns import IDLE
from traceql.analysis.steps.markers import Markers
from traceql.analysis.timeline import intervals
from traceql.analysis.timeline.intervals import END, LENGTH, START
from traceql.analysis.tree.activity import Activity
from traceql.model.limits import IDLE_GAP_MS, IDLE_GAP_STEPS, IDLE_GPU_SHARE
from traceql.model.names import Named, per_name
from traceql.vocabulary import host
from traceql.vocabulary.serving import Batch, batch_in

_MOSTLY_PAUSE = 0.9  # of the time up to the next marker, which leaves room for fetching the request
# A last pass with less than this share of every other's work is cut short. A kernel that marks passes can lie in the
# middle of the program's own, and then the last always is.
_OF_ANY_LOOP, _OF_A_KERNEL_LOOP = 0.5, 0.9


def host_passes(activity: Activity, markers: Markers, activities: pl.DataFrame) -> pl.DataFrame:
    """The passes, with `launches`, `idle`, `unrecorded` and `partial`."""
    passes = markers.passes.with_columns(pl.col("name").cast(pl.String), pause=False)
    if activity.api_calls.has(host.UNMAP_CALL):  # sleep and wake often have no range, only these calls
        activities = intervals.union(activities, activity.api_calls.matching(host.PIN_OR_MAP_CALL))
    if markers.work_only:
        passes = _with_pauses(activity, markers, passes, activities)
    passes = passes.with_columns(launches=intervals.count_in(activity.launches, passes))
    passes = passes.with_columns(idle=_idle(activity, markers, passes, activities) | _fillers(activity, passes))
    return passes.with_columns(unrecorded=_unrecorded(activity, passes), partial=_partial(activity, markers, passes))


def _idle(activity: Activity, markers: Markers, passes: pl.DataFrame, activities: pl.DataFrame) -> pl.Series:
    least_busy = IDLE_GPU_SHARE(activity.limits) * passes.select(LENGTH.clip(lower_bound=1)).to_series()
    no_launches = passes["launches"] == 0
    if markers.work is not None:
        idle = intervals.count_in(markers.work["start_ns"], passes) == 0
        # With no work marker anywhere it may only have been renamed, so a busy GPU speaks for the pass.
        if markers.work.height:
            return idle
        return idle & (no_launches | (intervals.covered(activity.busy, passes) < least_busy))
    has_ground = activity.api_calls.frame.height > 0 or "operator" in activity.op_kinds or markers.gpu_was_watched
    idle = no_launches & (has_ground or _repeated(passes))
    if idle.any():
        idle &= intervals.covered(activity.busy, passes) < least_busy
    if idle.any():
        idle &= (
            (intervals.count_in(activity.launch_starts, passes) == 0)
            & (intervals.count_in(activity.model_ops["start_ns"], passes) == 0)
            & (intervals.covered(intervals.union(activities, activity.model_ops), passes) == 0)
        )
    return idle | passes["pause"]


def _repeated(passes: pl.DataFrame) -> pl.Series:
    """Passes after which `Capture`'s number stayed the same, and a last one that is just like them."""
    name = pl.col("name")
    stayed = (name == name.shift(-1)).fill_null(False) & name.str.contains(host.PROFILER_STEP)
    is_alike = name.shift(-1).is_null() & (name == name.shift(1)) & (LENGTH <= 2 * LENGTH.filter(stayed).median())
    return passes.select(stayed | is_alike.fill_null(False)).to_series()


def _fillers(activity: Activity, passes: pl.DataFrame) -> pl.Series | bool:
    """An engine with no requests still runs dummy batches, to keep its peers' collectives going."""
    filler = activity.lexicon.pattern("filler")
    if (fillers := activity.annotations(filler)).is_empty():
        return False
    real = Named(activity.annotations(activity.lexicon.pattern("work_marker"), unless=filler)).matching(r"\d")
    return (intervals.count_in(fillers["start_ns"], passes) > 0) & (intervals.count_in(real["start_ns"], passes) == 0)


def _unrecorded(activity: Activity, passes: pl.DataFrame) -> pl.Series | bool:
    """The operators that launch kernels in other passes ran, and not one call was recorded."""
    silent = (passes["launches"] == 0) & ~passes["idle"]
    if not silent.any() or not passes["launches"].sum():
        return False
    silent &= intervals.count_in(activity.api_calls.frame["start_ns"], passes) == 0
    operators = intervals.count_in(activity.model_ops["start_ns"], passes)
    usual = operators.filter(passes["launches"] > 0).quantile(0.5) or 0
    return silent & (operators > 0) & (operators >= usual / 2)


def _partial(activity: Activity, markers: Markers, passes: pl.DataFrame) -> pl.Expr:
    """The last pass, if it lacks the optimizer that all the others have, or does far less than any of them."""
    working = passes.filter(~IDLE)
    is_cut = False
    if working.height > 2 and not passes["idle"][-1] and not markers.work_only and markers.work is None:
        work = (
            working["launches"]
            if working["launches"].sum()
            else intervals.count_in(activity.model_ops["start_ns"], working)
        )
        optimizers = intervals.count_in(activity.annotations(host.OPTIMIZER_STEP)["start_ns"], working)
        least_share = _OF_A_KERNEL_LOOP if markers.from_kernels else _OF_ANY_LOOP
        is_cut = bool(
            (least_share * work[:-1] > work[-1]).all() or ((optimizers[:-1] > 0).all() and not optimizers[-1])
        )
    return (pl.int_range(pl.len()) == pl.len() - 1) & is_cut


def _with_pauses(activity: Activity, markers: Markers, passes: pl.DataFrame, activities: pl.DataFrame) -> pl.DataFrame:
    """Split off, as a pass of its own, a long stretch without work that runs up to the next work marker."""
    least = IDLE_GAP_MS(activity.limits) * 1e6
    if not intervals.gaps(markers.ranges).select((LENGTH >= least).any()).item():
        return passes
    launches = activity.launch_starts.to_frame().select(START, end_ns=START + 1)
    stretches = intervals.gaps(intervals.union(markers.ranges, activity.busy, launches, activities, activity.model_ops))
    stretches = stretches.filter(LENGTH >= least)
    stretches = stretches.with_columns(index=intervals.containing(passes, stretches["start_ns"]))
    longest = stretches.sort(LENGTH, START).group_by("index").agg(pause_start=START.last(), pause_ns=LENGTH.last())
    passes = passes.with_row_index().join(longest, on="index", how="left", maintain_order="left")
    pause_start, pause_ns = pl.col("pause_start"), pl.col("pause_ns")
    usual = (LENGTH - pause_ns.fill_null(0)).median()
    splits = (pause_ns >= IDLE_GAP_STEPS(activity.limits) * usual) & (pause_ns >= _MOSTLY_PAUSE * (END - pause_start))
    # Requests that are still being decoded after a pause were kept waiting by it, so that is a cost and not idleness.
    batches = served_batches(activity).filter(pl.col("decodes") > 0)
    splits &= pl.lit(intervals.count_in(batches["start_ns"], passes) == 0).shift(-1, fill_value=True)
    working = passes.select("name", START, end_ns=pl.when(splits).then(pause_start).otherwise(END), pause=False)
    pauses = passes.filter(splits).select(name=pl.lit("(no work)"), start_ns=pause_start, end_ns=END, pause=True)
    return pl.concat([working, pauses]).sort(START, END)


def served_batches(activity: Activity) -> pl.DataFrame:
    """The engine's markers that tell their batch, in order, with the fields of `Batch`."""
    markers = activity.annotations(activity.lexicon.pattern("work_marker")).drop_nulls("start_ns")
    schema = {"phase": pl.String, "requests": pl.Int64, "tokens": pl.Int64, "decodes": pl.Int64}
    if markers.is_empty():
        return markers.hstack(pl.DataFrame(schema=schema))

    def batches(names: pl.Series) -> pl.Series:
        rows = [batch_in(name) or Batch(None, 0, None) for name in names]
        return pl.DataFrame(rows, schema, orient="row").to_struct()

    return intervals.outermost(markers.hstack(per_name(markers["name"], batches).struct.unnest()).drop_nulls("phase"))


def with_batches(activity: Activity, steps: pl.DataFrame, passes: pl.DataFrame) -> pl.DataFrame:
    """Adds `phase`, `requests` and `tokens`, from the engine's markers within each pass."""
    if (markers := served_batches(activity)).is_empty():
        return steps
    phase = pl.when(pl.col("phase").n_unique() > 1).then(pl.lit("mixed")).otherwise(pl.first("phase"))
    tokens = pl.when(~pl.col("tokens").has_nulls()).then(pl.sum("tokens"))
    served = markers.group_by(step=intervals.containing(passes, markers["start_ns"]).cast(steps["step"].dtype))
    served_by_step = served.agg(pl.max("requests"), phase=phase, tokens=tokens)
    return steps.join(served_by_step, on="step", how="left", maintain_order="left")

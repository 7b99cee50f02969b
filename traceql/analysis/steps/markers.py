"""Find the range that opens each pass of a process's loop."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import polars as pl

from traceql.analysis.timeline import intervals
from traceql.analysis.timeline.intervals import END, LENGTH, START
from traceql.analysis.tree.activity import IS_LAUNCHED_WORK, Activity
from traceql.analysis.tree.kernel_names import label
from traceql.model.frames import HOST_FRAMES
from traceql.model.names import any_of, matches, per_name, renamed
from traceql.vocabulary import host

_OWN_PASS = 0.2  # of the usual work between two optimizers' steps; with less, both belong to one pass


@dataclass(frozen=True)
class Markers:
    passes: pl.DataFrame  # `name`, and `start_ns` to `end_ns` from marker to marker
    label: str
    tid: int | None
    ranges: pl.DataFrame  # the markers themselves
    work: pl.DataFrame | None = None  # the work markers, where the passes come from a pass marker
    work_only: bool = False
    inferred: bool = False
    from_kernels: bool = False
    are_kept: bool = False  # by a slice, from the whole trace
    gpu_was_watched: bool = False


def find_markers(activity: Activity, step: str | None) -> Markers | None:
    if step:
        return (
            _opening(activity, activity.annotations(step), one_family=True)
            or _opening(activity, activity.annotations(step, calls=True), one_family=True, encloses=False)
            or _at_kernels(activity, step)
        )
    return next(filter(None, _known(activity)), None)


def _at_kernels(activity: Activity, pattern: str) -> Markers | None:
    """Each launch of a kernel that matches, by its name or its label, opens a pass."""
    work = activity.gpu.filter(IS_LAUNCHED_WORK).select("name", start_ns=pl.coalesce("launch_ns", START)).drop_nulls()
    named = work.filter(matches(work["name"], pattern) | matches(renamed(work["name"], label), pattern))
    if named.is_empty():
        return None
    starts = named.select(START.unique().sort())
    passes = starts.with_columns(end_ns=START.shift(-1, fill_value=pl.lit(work["start_ns"]).max() + 1))
    return passes_from(passes, label(named["name"][0]))


def passes_from(passes: pl.DataFrame, kernel: str) -> Markers:
    """Passes that a kernel marks, and no range."""
    rows = passes.with_columns(name=pl.lit(f"kernel {kernel}", pl.Categorical))
    return Markers(rows, f"kernel {kernel}", None, rows, from_kernels=True)


def _known(activity: Activity) -> Iterator[Markers | None]:
    lexicon = activity.lexicon
    if found := _opening(activity, activity.annotations(host.PROFILER_STEP)):
        yield _numbered(activity, found)
    pairs = [(any_of(lexicon.own.pass_marker), any_of(lexicon.own.work_marker))]
    pairs += [(marker, known.work_marker) for known in lexicon.frameworks for marker in known.pass_markers]
    for pass_marker, work_marker in pairs:
        if found := _opening(activity, activity.annotations(pass_marker), encloses=False):
            yield replace(found, work=activity.annotations(work_marker) if work_marker else None)
    if found := _opening(activity, activity.annotations(lexicon.pattern("work_marker"))):
        yield replace(found, work_only=True)
    if found := _opening(activity, activity.annotations(lexicon.pattern("step_marker"))):
        yield _with_fetches(activity, found)
    if found := _opening(activity, activity.annotations(host.PLAIN_STEP), one_family=True):
        yield _with_fetches(activity, found)
    yield _closing(activity, activity.annotations(host.OPTIMIZER_STEP))


def _numbered(activity: Activity, markers: Markers) -> Markers:
    """Where the profiler's numbers do not run on, one capture ends and another begins."""
    number = pl.col("name").cast(pl.String).str.extract(r"#(\d+)").cast(pl.Int64, strict=False)
    runs_on = (number.shift(-1) - number).is_in([0, 1]).fill_null(True)
    passes = markers.passes.with_columns(end_ns=pl.when(runs_on).then(END).otherwise(markers.ranges["end_ns"]))
    ended = activity.ranges.matching(f"^{host.LOOP_ENDED}$")["start_ns"]
    if passes.height > 1 and len(ended):
        passes = passes.filter(intervals.count_in(ended, passes) == 0)
    return replace(markers, passes=passes) if passes.height else markers


def _with_fetches(activity: Activity, markers: Markers) -> Markers:
    """Where a loop fetches each batch before it opens the step's range, the step begins with that fetch."""
    fetches = activity.annotations(activity.lexicon.pattern("data")).filter(pl.col("tid") == markers.tid)
    between = markers.ranges.select(start_ns=END.shift(1, fill_value=-intervals.FOREVER), end_ns=START)
    fetches = intervals.outermost(fetches)
    last = fetches.group_by(index=intervals.containing(between, fetches["start_ns"])).agg(fetch_ns=START.max())
    if last["index"].count() < max(markers.passes.height - 1, 1):
        return markers
    passes = markers.passes.with_row_index().join(last, on="index", how="left", maintain_order="left")
    start = pl.coalesce("fetch_ns", START)
    return replace(markers, passes=passes.select("name", start_ns=start, end_ns=start.shift(-1).fill_null(END.last())))


def with_family(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds `family`: the name with each number as N."""
    return rows.with_columns(
        family=per_name(rows["name"], lambda names: names.str.replace_all(r"\d+", "N").cast(pl.Categorical))
    )


def _on_one_thread(rows: pl.DataFrame, *, one_family: bool) -> pl.DataFrame:
    """The outermost rows of the thread, and if asked the family, that has the most."""
    if rows.is_empty():
        return rows
    rows = rows.drop_nulls("start_ns")
    # A marker that was never closed still opens a pass, unless nothing follows to end that pass.
    rows = rows.filter(END.is_not_null() | (START.max() > START)).with_columns(END.fill_null(START + 1))
    if rows.is_empty():
        return rows
    rows = with_family(pl.concat(intervals.outermost(thread) for thread in rows.partition_by("tid")))
    keys = ["tid", "family"] if one_family else ["tid"]
    sizes = rows.group_by(keys).agg(pl.len(), total=LENGTH.sum(), first=START.min())
    best = sizes.sort("len", "total", "first", "tid", descending=[True, True, False, False]).head(1)
    return rows.join(best, on=keys, how="semi", maintain_order="left")


def _opening(
    activity: Activity, rows: pl.DataFrame, *, one_family: bool = False, encloses: bool = True
) -> Markers | None:
    rows = _on_one_thread(rows, one_family=one_family)
    return None if rows.is_empty() else opened_by(activity, rows, encloses=encloses)


def opened_by(activity: Activity, rows: pl.DataFrame, *, encloses: bool) -> Markers:
    """Passes from sorted markers of one thread.

    If they do not enclose, the last runs to the thread's last event before the process begins to exit, or to the call
    that stops the profiler.
    """
    tid, last_start, end = rows["tid"][0], rows["start_ns"][-1], rows["end_ns"][-1]
    if not encloses:
        is_later = START.is_between(last_start, _exit_begins(activity, last_start), closed="left")
        later = (activity.frames[name].filter(pl.col("tid") == tid, is_later) for name in HOST_FRAMES)
        stops = activity.annotations(host.PROFILER_STOP, calls=True).filter(pl.col("tid") == tid, last_start < START)
        end = max(end, min([(intervals.hull(*later) or (0, end))[1], *stops["start_ns"]]))
    passes = rows.select("name", START, end_ns=START.shift(-1, fill_value=end))
    return Markers(passes, _label(rows), tid, rows)


def _exit_begins(activity: Activity, since: int) -> int:
    """When the process first tears CUDA down, after a time and after its last launch."""
    calls = activity.api_calls.matching(host.TEAR_DOWN_CALL, columns=["start_ns"]).to_series()
    closing = calls.filter(calls > max([since, *activity.launches.tail(1)]))
    return min(closing, default=intervals.FOREVER)


def _label(rows: pl.DataFrame) -> str:
    """The name if all share it, else the commonest family."""
    return str(rows["name"][0] if rows["name"].n_unique() == 1 and rows.height > 1 else rows["family"].mode().sort()[0])


def _closing(activity: Activity, rows: pl.DataFrame) -> Markers | None:
    """The optimizer ends a pass. Several in a row, with next to no work between them, end one pass."""
    rows = _on_one_thread(rows, one_family=False)
    if rows.is_empty() or activity.span is None:
        return None
    between = intervals.gaps(rows).filter(END >= START)
    if between.height == rows.height - 1 > 0:
        events = activity.launches if len(activity.launches) else activity.model_ops["start_ns"]
        updating = intervals.union(activity.annotations(host.OPTIMIZER_WORK))
        work = intervals.count_in(events.filter(~intervals.within(updating, events)), between)
        usual = int(work.sum()) / len(work)
        ends_pass = work > _OWN_PASS * min(usual, work.filter(work > 0).quantile(0.75) or 0) if usual else None
        if ends_pass is not None:
            rows = rows.filter(ends_pass.append(pl.Series([True])))
        else:  # nothing to count: go by the names, the last of a cycle ending the pass
            rows = rows.filter(pl.col("family") == pl.col("family").unique(maintain_order=True).last())
    passes = rows.select("name", start_ns=END.shift(1, fill_value=activity.span[0]), end_ns=END)
    return Markers(passes, _label(rows), rows["tid"][0], rows)

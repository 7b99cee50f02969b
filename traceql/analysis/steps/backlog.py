"""How long a capture's first step was held up by work from before the capture."""

import polars as pl

from traceql.analysis.steps.gaps import find_gaps, queued
from traceql.analysis.timeline import intervals
from traceql.analysis.timeline.intervals import END, LENGTH, START
from traceql.analysis.tree.activity import IS_LAUNCHED_WORK, Activity
from traceql.model.limits import LAUNCH_LATENCY_US

_OPENING_SHARE = 0.02  # of its own kernel time, which may run on a free stream before the rest has to wait
_LEAST_LATENCIES = 5  # a shorter delay is a launch's own jitter


def under_way_ns(work: pl.DataFrame) -> int:
    """When the bulk of a set of work begins."""
    return int(work.select(START.get((LENGTH.cum_sum() > _OPENING_SHARE * LENGTH.sum()).arg_max())).item())


def backlog_ns(activity: Activity, passes: pl.DataFrame, is_own: pl.Series) -> int:
    """`passes` are the opening one and the next, if there is one."""
    start, work_end = passes["start_ns"][0], passes["work_end"][0]
    its_records = activity.gpu.filter(is_own).drop_nulls("end_ns")
    kernels = intervals.union(its_records.filter(IS_LAUNCHED_WORK))
    if kernels.is_empty() or activity.launches_block:  # then nothing can have been queued
        return 0
    set_aside = activity.gpu.filter(is_own & END.is_null())["start_ns"].drop_nulls()  # they did start when they say
    begun = min([under_way_ns(kernels), *set_aside])
    least = max(_LEAST_LATENCIES * LAUNCH_LATENCY_US(activity.limits) * 1000, ((work_end or begun) - start) / 100)
    if begun - start < least:
        return 0
    opening = intervals.span(start, begun)
    launched = its_records.select(start_ns=activity.of_launch("end_ns", its_records), end_ns=START)
    waiting = intervals.intersect(intervals.union(launched, activity.blocking_calls.filter(START < begun)), opening)
    foreign = activity.gpu.lazy().filter(pl.col("launch").is_null() | (pl.col("launch_ns") < start), START < begun)
    earlier = intervals.intersect(intervals.union(foreign.select(START, END).collect()), opening)
    behind_earlier = intervals.intersect(intervals.subtract(waiting, kernels), earlier)
    held = intervals.union(intervals.subtract(waiting, intervals.union(its_records)), behind_earlier)
    held = held.filter(LENGTH > LAUNCH_LATENCY_US(activity.limits) * 1000)
    # A host that is simply busy for most of the opening is no backlog.
    so_far = held.select(start_ns=pl.lit(start, pl.Int64), end_ns=END)
    ends = so_far.filter(2 * intervals.covered(intervals.union(held, earlier), so_far) >= LENGTH)["end_ns"]
    if ends.is_empty() or ends[-1] - start < least:
        return 0
    backlog: int = ends[-1] - start
    return 0 if earlier.is_empty() and _recurs(activity, passes, backlog) else backlog


def _recurs(activity: Activity, passes: pl.DataFrame, wait_ns: int) -> bool:
    """A wait that the next step has too is the loop's own."""
    if passes.height < 2 or None in passes["work_end"].to_list():
        return False
    following = intervals.span(*passes["work_end"])
    waits = intervals.intersect(queued(find_gaps(activity, activity.busy)), following)
    return bool(waits.select(LENGTH.max().fill_null(0) * 2 >= wait_ns).item())

"""Patterns to suggest for `--step` where the loop was not found. Each has been tried, and gives regular steps."""

import re
from collections.abc import Iterator
from itertools import islice

import polars as pl

from traceql.analysis.steps.kernel_loop import runs_numbered_layers
from traceql.analysis.steps.markers import find_markers, with_family
from traceql.analysis.timeline import intervals
from traceql.analysis.timeline.intervals import LENGTH
from traceql.analysis.tree.activity import Activity
from traceql.model.names import any_of
from traceql.vocabulary import host

_TRIED, _OFFERED, _LONGEST = 8, 3, 60  # each try is a pass over the launches; what fits two lines of a report
_ALIKE, _REGULAR = 0.2, 0.7  # that share of the passes must be within a fifth of the usual work
_SLOWER = 2  # times the usual pass, from which one is irregular
_LEAST_SHARE = 0.5  # of the GPU's time must be in the regular passes
_LEAST_SHARE_OF_GRAPHS = 0.2  # a graph that is replayed evenly is a loop, whatever else the program does
_OPTIMIZER, _LEAST_UPDATES = r"^Optimizer\.step", 3  # two may be the optimizers of one step


def step_candidates(activity: Activity) -> list[str]:
    patterns = (pattern for pattern in islice(_patterns(activity), _TRIED) if _gives_regular_steps(activity, pattern))
    return list(islice(patterns, _OFFERED))


def loop_within_step(activity: Activity) -> list[str]:
    """A profiler that is stepped once puts one marker around the whole loop. The optimizer marks its passes."""
    updates = activity.annotations(_OPTIMIZER)
    is_loop = updates.height >= _LEAST_UPDATES and updates["name"].n_unique() == 1
    return [_OPTIMIZER] if is_loop and _gives_regular_steps(activity, _OPTIMIZER) else []


def _patterns(activity: Activity) -> Iterator[str]:
    """For the ranges that repeat around launches, then for launches of graphs, then for waits; the rarest first."""
    ranges = activity.ranges.matching(".", unless=any_of((host.LIBRARY_RANGE, host.LAYER))).drop_nulls("end_ns")
    launching = ranges.filter(intervals.count_in(activity.launches, ranges) > 0)
    for rows in (launching, *map(activity.api_calls.matching, (host.GRAPH_LAUNCH, host.SYNC_CALL))):
        families = with_family(rows).group_by("family").agg(pl.len(), pl.first("name")).filter(pl.col("len") > 1)
        for name in families.sort("len", "name")["name"].head(_TRIED // 2):
            if name.isprintable() and len(name) <= _LONGEST:
                yield "^" + re.sub(r"\d+", r"\\d+", re.sub(r"[][(){}.*+?|^$\\]", r"\\\g<0>", name)) + "$"


def _gives_regular_steps(activity: Activity, pattern: str) -> bool:
    markers = find_markers(activity, pattern)
    if markers is None or markers.passes.height < 2:
        return False
    work = activity.gpu.group_by(index=intervals.containing(markers.passes, activity.gpu["launch_ns"]))
    rows = work.agg(pl.len(), ns=LENGTH.sum()).drop_nulls("index")
    is_alike = ((pl.col("len") / pl.col("len").median() - 1).abs() <= _ALIKE) & (
        (pl.col("ns") / pl.col("ns").median()).is_between(1 / _SLOWER, _SLOWER)
    )
    regular = rows.filter(is_alike)
    least_share = _LEAST_SHARE_OF_GRAPHS if re.search(host.GRAPH_LAUNCH, markers.label) else _LEAST_SHARE
    is_most = regular["ns"].sum() >= least_share * intervals.length(activity.gpu)
    is_regular = regular.height >= max(_REGULAR * markers.passes.height, 2)
    return is_regular and is_most and not runs_numbered_layers(activity, markers.passes)

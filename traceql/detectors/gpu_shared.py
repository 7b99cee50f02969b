"""Another process takes turns on this GPU.

A warning. A GPU runs one process at a time, and switches between them every few milliseconds. A kernel that is under way at
a switch seems to last one time slice longer, whatever the kernel is. So the sign is many runs, of at least four different
kernels, that each exceed their own usual time by about the same amount, while most runs take their usual time.
Together they must lose 5% of kernel time.

    $ nvidia-smi                        # lists two processes on GPU 0
    $ CUDA_VISIBLE_DEVICES=1 python train.py   # cure: a GPU of its own

The prediction gives each stretched run its usual time, and takes out the waits in which queued work did not run.

Evidence: `runs`, `slice_ns`, `share`, `assumption`.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from traceql.analysis.replay.changes import Change
from traceql.analysis.steps.traced import TracedProcess
from traceql.analysis.timeline import intervals
from traceql.analysis.timeline.intervals import END, LENGTH, START
from traceql.analysis.timeline.sets import sides
from traceql.diagnosis.rule import Claim, Rule, Scope, Stage
from traceql.model.ranking import Effort
from traceql.model.wording import duration, percent

_LEAST_SLICE_NS = 400_000  # the driver's shortest slices are about half a millisecond
_SAME_SLICE = 0.15  # by this share two stretches may differ
_ALIKE, _LEAST_RUNS, _LEAST_KERNELS = (
    0.3,
    10,
    4,
)  # of the stretched runs must have the same slice: that many, of so many kernels
_SHORT, _LEAST_SHORT = 0.25, 3  # of a slice; no change of shape stretches so many kernels that are this short
_MOST_STRETCHED = 0.5  # of all runs; more are steps with larger inputs
_LEAST_LOST = 0.05  # of kernel time; a few layers that share a grid but not a shape can lose less by chance
_MOST_RECORDS, _LEAST_STEPS = 60_000, 3  # enough to find a usual run; from so many steps a kernel is known by its place
_EXCESS, _USUAL = pl.col("excess"), pl.col("usual")


def _check(scope: Scope) -> Iterator[Claim]:
    process, steps = scope.traced, scope.windows
    if process is None or scope.replayed.is_empty() or not process.activity.has_launched_work:
        return
    around = max(_MOST_RECORDS * steps.height // max(int(steps["kernels"].sum()), 1) - scope.replayed.height, 0)
    steps = steps.filter(
        pl.col("step").is_between(scope.replayed["step"][0] - around, scope.replayed["step"][-1] + around)
    )
    if (runs := _runs(process, steps)) is None:
        return
    stretched = runs.filter(_EXCESS >= _LEAST_SLICE_NS)
    if not (slice_ns := _common_slice(stretched)) or stretched.height > _MOST_STRETCHED * runs.height:
        return
    lost_ns, total_ns = int(stretched["excess"].sum()), int(steps["duration_ns"].sum())
    if lost_ns < _LEAST_LOST * intervals.length(runs):
        return
    yield Claim(
        message=f"{stretched.height:,} runs of all kinds of kernels each last about {duration(slice_ns)} longer than usual, or "
        f"a multiple of that, as when another process takes time slices on this GPU. That is {percent(lost_ns / total_ns)} of the step.",
        evidence={"runs": stretched.height, "slice_ns": slice_ns, "share": lost_ns / total_ns},
        fix="Find the other process with nvidia-smi, and stop it or give this job a GPU of its own (CUDA_VISIBLE_DEVICES). "
        "Until then, these kernels' times say little about the kernels.",
        at_stake_ns=lost_ns * scope.windows.height // steps.height,
        remedy=Change(records=stretched.select("row", factor=_USUAL / LENGTH), without_holds=True),
        assumption="with the GPU to itself",
        effort=Effort.SETTING,
        instances=stretched,
        has_one_place=False,
        supersedes="gpu-waiting",
    )


def _runs(process: TracedProcess, steps: pl.DataFrame) -> pl.DataFrame | None:
    """The steps' compute kernels, each with the `usual` time of its like and its `excess`. None if few are long enough.

    Like runs have one name and grid, and the same place in their step or, with few steps, the same neighbours.
    """
    kernels = process.activity.part_of("kernels", process.activity.gpu)
    rows = process.belongs(kernels, steps).arg_true()
    runs = kernels[rows].hstack([rows.alias("row"), process.frames["kernels"]["blocks"].gather(rows)])
    if np.count_nonzero(np.subtract(*sides(runs)[::-1]) >= _LEAST_SLICE_NS) < _LEAST_RUNS:
        return None
    runs = runs.filter(pl.col("kind") == "kernel", END.is_not_null()).sort("device", "stream", START)
    name, like = pl.col("name").to_physical(), ["name", "blocks"]
    if steps.height >= _LEAST_STEPS:
        runs = runs.hstack([process.step_of(runs["launch_ns"])])
        places = {"place": pl.int_range(pl.len()).over("step", *like)}
    else:
        places = {f"neighbour {offset}": name.shift(offset) for offset in (-1, 1, 2)}
    runs = runs.with_columns(**places).with_columns(usual=LENGTH.min().over(*like, *places))
    return runs.with_columns(excess=LENGTH - _USUAL)


def _common_slice(stretched: pl.DataFrame) -> int | None:
    """The excess that many runs share, if different kernels have it, and short ones too."""
    if stretched.height < _LEAST_RUNS:
        return None
    excess = np.sort(stretched["excess"].to_numpy())
    near = np.searchsorted(excess, excess * (1 + _SAME_SLICE)) - np.searchsorted(excess, excess * (1 - _SAME_SLICE))
    alike = stretched.filter((_EXCESS / int(excess[near.argmax()]) - 1).abs() <= _SAME_SLICE)
    slice_ns = int(np.median(alike["excess"].to_numpy()))
    is_common = (
        alike.height >= max(_ALIKE * stretched.height, _LEAST_RUNS) and alike["name"].n_unique() >= _LEAST_KERNELS
    )
    return slice_ns if is_common and alike.filter(_USUAL < _SHORT * slice_ns).height >= _LEAST_SHORT else None


RULE = Rule(stage=Stage.WASTE, severity="warning", needs_gain=True, process=_check)

"""The host's calls that are known to starve a GPU, by kind."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from traceql.analysis.steps.activities import on_threads
from traceql.analysis.steps.host_time import os_calls
from traceql.analysis.steps.traced import TracedProcess
from traceql.analysis.timeline import intervals
from traceql.analysis.timeline.intervals import END, LENGTH, START
from traceql.analysis.tree.kernel_names import class_by_name
from traceql.model.names import Named, any_of, renamed
from traceql.vocabulary import host
from traceql.vocabulary.kernels import PRODUCT_CLASSES

CAUSES = ("compilation", "garbage-collection", "allocator", "cold-start", "io", "optimizer-groups")
_FIRST_USE_NS = 1_000_000  # a launch that takes this long with nothing queued is loading its module
_MANY_FREES = 50  # so many are churn even within one step
_LIBRARY_LOAD_NS, _LEAST_SET_UP_CALLS = 20_000_000, 3  # one kernel's module loads sooner, and with fewer calls
_OPENING_RECORDS, _MOST_HELPERS = 20_000, 2  # a library has been used by then; kernels that prepare its first product
_MANY_GROUPS = 20  # decay by layer makes about a dozen


def host_causes(
    process: TracedProcess, windows: pl.DataFrame, gaps: pl.DataFrame
) -> Iterator[tuple[str, pl.DataFrame]]:
    """For each of `CAUSES`, its rows that overlap the gaps.

    Compiling or allocating only once is part of a cold start.
    """
    activity, system = process.activity, Named(os_calls(process, gaps))

    def during(*frames: pl.DataFrame) -> pl.DataFrame:
        filled = [rows for rows in frames if rows.height] or frames[:1]
        rows = pl.concat(on_threads(rows, process.threads)[["name", "start_ns", "end_ns"]] for rows in filled)
        return intervals.overlapping(rows, gaps)

    def of_system(pattern: str) -> pl.DataFrame:
        calls = system.matching(pattern)
        return calls.with_columns(name=renamed(calls["name"], "{}()".format)) if calls.height else calls

    def repeats(rows: pl.DataFrame) -> bool:
        return bool(process.has_steps and (intervals.count_in(rows["start_ns"], windows) > 0).sum() > 1)

    compiling = intervals.outermost(during(activity.annotations(host.COMPILATION)))
    allocating = during(activity.api_calls.matching(host.ALLOCATOR_CALL))
    churns = repeats(allocating) or Named(allocating).matching("Free").height >= _MANY_FREES
    if repeats(compiling):
        yield "compilation", compiling
    yield "garbage-collection", during(activity.annotations(host.GARBAGE_COLLECTION))
    if churns:
        yield "allocator", allocating
    slow_calls = activity.api_calls.frame.lazy().filter(LENGTH >= _FIRST_USE_NS).collect()
    starting = during(
        activity.annotations(any_of((host.SET_UP_CALL, host.AUTOTUNING)), calls=True),
        Named(slow_calls).matching(host.LAUNCH, unless=host.GRAPH_LAUNCH),
        of_system(host.CHILD_PROCESS_CALL),
        Named(activity.frames["overhead"]).matching(host.LOADING),
        *_library_loads(process),
        *_script_compilations(process),
    )
    once = [rows for rows, is_repeated in ((compiling, repeats(compiling)), (allocating, churns)) if not is_repeated]
    if windows.height < 3 or (intervals.covered(intervals.union(starting), windows) > 0).sum() <= windows.height / 2:
        yield "cold-start", pl.concat([starting, *once])
    yield "io", during(of_system(host.IO_CALL), activity.annotations(host.IO_FUNCTION))
    yield "optimizer-groups", during(_optimizers_with_many_groups(process))


def _opening_records(process: TracedProcess) -> pl.DataFrame:
    """The first GPU records, in the order of their launches."""
    return process.activity.gpu.head(_OPENING_RECORDS).drop_nulls("launch_ns").sort("launch_ns")


def _library_loads(process: TracedProcess) -> Iterator[pl.DataFrame]:
    """cuDNN and cuBLAS are read from disk on first use, which shows as a long silence with a few set-up calls in it.

    Such a stretch runs from the launch or copy before it to the library's first kernel, or to a helper just before
    that.
    """
    activity = process.activity
    if not activity.api_calls.has(any_of((host.SET_UP_CALL, host.FREE_CALL))):
        return
    opening = _opening_records(process)
    handed = intervals.array(opening["launch_ns"])
    is_matrix = renamed(opening["name"], class_by_name).is_in(PRODUCT_CLASSES) & opening["name"].is_first_distinct()
    firsts = np.flatnonzero(is_matrix.to_numpy())
    ends = np.unique(np.maximum(firsts[:, None] - np.arange(_MOST_HELPERS + 1), 0))
    ends = ends[ends > 0]
    silences = pl.DataFrame({"start_ns": handed[ends - 1], "end_ns": handed[ends]}).filter(LENGTH >= _LIBRARY_LOAD_NS)
    set_up = activity.api_calls.matching(any_of((host.SET_UP_CALL, host.FREE_CALL)))["start_ns"]
    loads = silences.filter(intervals.count_in(set_up, silences) >= _LEAST_SET_UP_CALLS)
    name, tid = pl.lit("loading cuDNN or cuBLAS", pl.Categorical), pl.lit((process.threads or [0])[0], pl.Int64)
    yield loads.with_columns(name=name, tid=tid)


def _script_compilations(process: TracedProcess) -> Iterator[pl.DataFrame]:
    """TorchScript compiles a fused kernel on first use, which shows as a long silence within the scripted function."""
    activity = process.activity
    if activity.ops.frame.is_empty() or not activity.kernels.has(host.SCRIPT_FUSED_KERNEL):
        return
    launched = _opening_records(process)
    is_first_use = pl.lit(Named(launched).mask(host.SCRIPT_FUSED_KERNEL)) & pl.col("name").is_first_distinct()
    silences = launched.with_columns(start_ns=pl.col("launch_ns").shift(1, fill_value=0), end_ns="launch_ns")
    silences = silences.filter(is_first_use)
    operators = intervals.rows_where(activity.ops.frame, process.foreground.is_operator)
    operators = intervals.outermost(operators.filter(LENGTH >= _LIBRARY_LOAD_NS))
    around = intervals.innermost(operators, silences["end_ns"])
    silences = silences.select(
        END,
        start_ns=pl.max_horizontal(START, around["start_ns"]),
        tid=around["tid"].cast(pl.Int64),
        name=pl.lit("TorchScript's compiler", pl.Categorical),
    )
    yield silences.drop_nulls("tid").filter(LENGTH >= _LIBRARY_LOAD_NS)


def _optimizers_with_many_groups(process: TracedProcess) -> pl.DataFrame:
    """Steps of an optimizer that repeats each of its operations over many tensors, once for each group."""
    activity = process.activity
    steps = activity.annotations(host.OPTIMIZER_STEP)
    if process.on_cpu or not activity.ops.has(host.GROUPED_OPTIMIZER_OP):
        return steps.clear()
    calls = activity.ops.matching(host.GROUPED_OPTIMIZER_OP, columns=["name", "start_ns"])
    each_kind = intervals.count_in(calls["start_ns"], steps) / calls["name"].n_unique()
    return steps.filter(each_kind >= _MANY_GROUPS)

"""Work a change out in the terms of a process's graph, so that it can be replayed once the events are gone."""

import re
from collections.abc import Iterator, Sequence
from math import inf

import numpy as np
import polars as pl

from traceql.analysis.arrays import Floats, at, position_among
from traceql.analysis.replay.changes import PART_NAMES, Change
from traceql.analysis.replay.events import column, times_of
from traceql.analysis.replay.graph import Role
from traceql.analysis.replay.scaling import Scaling, product, scaled, strongest
from traceql.analysis.replay.window import Window
from traceql.analysis.steps.activities import PART_ROLES, ROLE, on_threads
from traceql.analysis.steps.breakdown import ON_GPU
from traceql.analysis.steps.process import Process
from traceql.analysis.steps.timed import TimedProcess, elapsed
from traceql.analysis.steps.traced import TracedProcess
from traceql.analysis.timeline import intervals
from traceql.analysis.tree.kernel_names import label
from traceql.analysis.tree.tree import PATH_BREAK
from traceql.model.digest import Asked, Effect
from traceql.model.names import any_of, matches, per_name, renamed, search
from traceql.model.packing import Arrays, packed


def effect_on_trace(window: Window, changes: Sequence[Change]) -> Effect:
    """The changes are the parts of one remedy, such as one for each serving phase."""
    parts = frozenset(PART_NAMES[name] for change in changes for name in change.asked.without if name in PART_NAMES)
    process, graph = window.process, window.graph
    named = [
        on_threads(_matching_host(process, name), process.threads)
        for change in changes
        for name in change.asked.without
        if name not in PART_NAMES
    ]
    everything = intervals.span(int(graph.start.min()), int(graph.end.max()) + 1)
    removed = [*named, *_host_time_of(window, parts, everything)]
    removed += [change.host_time for change in changes if change.host_time is not None]
    unblocked = [*named, *(change.unblocked for change in changes if change.unblocked is not None)]
    if as_graphs := any(change.asked.graphs for change in changes):
        removed.append(process.activity.blocking_launches)  # their returns go too, unlike those of other waits
    arrays = product([_removal(*removed), *_host_factors(process, changes)]).stored("host")
    arrays |= _removal(*unblocked).stored("unblocked")
    if as_graphs:
        arrays |= _removal(intervals.subtract(everything, window.account.not_overhead)).stored("launching")
    if ((factors := _record_factors(window, changes, parts)) != 1).any():
        arrays["factors"] = factors.astype(np.float32)
    return Effect(
        packed(arrays),
        without_holds="other" in parts or any(change.without_holds for change in changes),
        without_latencies="other" in parts,
        overlaps=any(change.asked.overlap for change in changes),
        step_factor=min(change.step_factor for change in changes),
    )


def _removal(*times: pl.DataFrame) -> Scaling:
    return scaled(*times_of(intervals.union(*times)), 0)


def _host_time_of(window: Window, parts: frozenset[str], everything: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """The host's time in some parts of the breakdown."""
    process, activity = window.process, window.process.activity
    yield from (times for part, times in process.host_parts.items() if part in parts)
    if "offload" in parts:  # a copy that is not made needs no call
        copies = activity.gpu.lazy().filter(ON_GPU["offload"]).select("launch").collect()
        yield pl.DataFrame([activity.of_launch(side, copies) for side in ("start_ns", "end_ns")])
    if "other" in parts:
        yield intervals.subtract(everything, window.account.parts)


def _host_factors(process: TracedProcess, changes: Sequence[Change]) -> Iterator[Scaling]:
    for change in changes:
        if change.host_factors is not None:
            rows = change.host_factors.sort("start_ns")
            yield Scaling(*times_of(rows), column(rows, "factor", pl.Float64))
        if process.on_cpu:  # its operators stand for kernels
            yield strongest(
                scaled(*times_of(intervals.union(_matching_host(process, pattern))), 1 / speedup)
                for pattern, speedup in change.asked.faster
            )


def _record_factors(window: Window, changes: Sequence[Change], parts: frozenset[str]) -> Floats:
    """For each node, by what its time is multiplied. Only records have a factor here."""
    process, graph, gpu = window.process, window.graph, window.process.activity.gpu
    nodes = np.flatnonzero(graph.on_gpu & (graph.row >= 0))
    rows, factors = graph.row[nodes], np.ones(len(graph.row))
    if "communication" in parts:
        factors[graph.role == Role.COMMUNICATION] = 0
    for positions in (change.without_collectives for change in changes if change.without_collectives is not None):
        factors[np.isin(graph.collective, positions.to_numpy())] = 0
    if process.on_cpu:
        return factors
    if gone := [ON_GPU[part] for part in parts if part in ON_GPU]:
        factors[nodes[gpu[rows].select(pl.any_horizontal(gone)).to_series().to_numpy()]] = 0
    for change in changes:
        if change.asked.gpu:
            factors[nodes[gpu[rows].select(ON_GPU["compute"]).to_series().to_numpy()]] /= change.asked.gpu
        if change.asked.faster:
            records = process.tree.records_at(pl.Series(rows, dtype=pl.UInt32))
            by_pattern = [
                np.where(_matching_records(records, pattern).to_numpy(), 1 / speedup, np.nan)
                for pattern, speedup in change.asked.faster
            ]
            factors[nodes] *= np.nan_to_num(np.fmin.reduce(by_pattern), nan=1)  # the strongest pattern counts alone
        if change.records is not None:
            listed = position_among(column(change.records, "row"), rows)
            factors[nodes] *= at(column(change.records, "factor", pl.Float64), listed, 1)
    return factors


def _matching_records(records: pl.DataFrame, pattern: str) -> pl.Series:
    """Of rows of `Tree.records`. A module stands for what lies within it too."""
    kind = records["kind"].cast(pl.String).cast(pl.Categorical)
    named = (
        records["name"],
        renamed(records["name"], label),
        records["kernel_class"].fill_null(kind),
        records["operator"],
    )
    within = per_name(
        records["module_path"],
        lambda paths: pl.Series(
            [search(pl.Series(path.split(PATH_BREAK)), pattern).any() for path in paths], dtype=pl.Boolean
        ),
    )
    hits = (matches(names, pattern).alias(str(i)) for i, names in enumerate(named))
    return pl.select(pl.any_horizontal(*hits, within.fill_null(False))).to_series()


def _matching_host(process: TracedProcess, pattern: str) -> pl.DataFrame:
    """A name may also be given as it is, parentheses and all."""
    return process.activity.annotations(any_of((pattern, f"^{re.escape(pattern)}$")), calls=True)


def launches_within(process: TracedProcess, pattern: str) -> bool:
    """Whether kernels are launched in the host's ranges, operators or calls that match."""
    return bool(intervals.count_in(process.activity.launches, intervals.union(_matching_host(process, pattern))).sum())


def effect_on_log(process: TimedProcess, changes: Sequence[Change]) -> Effect:
    """A timer has no place in its step, so the effect is the time that it saves in each usual step, by its name."""
    saved: Arrays = {}
    for asked in (change.asked for change in changes):
        for pattern, speedup in (*asked.faster, *((name, inf) for name in asked.without)):
            for name, times in _timed(process, pattern).items():
                saved[name] = np.fmax(saved.get(name, np.nan), times * (1 - 1 / speedup))
    for name in filter(None, (change.own_time_of for change in changes)):
        phase = process.loop_phases.filter(name=name)
        saved[name] = process.usual["step"].replace_strict(phase["step"], phase["duration_ns"], default=0).to_numpy()
    return Effect(
        packed({f"saved {name}": times for name, times in saved.items()}),
        step_factor=min(change.step_factor for change in changes),
    )


def _timed(process: TimedProcess, pattern: str) -> dict[str, Floats]:
    """For each timer that a pattern or a part stands for, its time in each usual step.

    Timers that lie within another that is named, or that ran side by side, count once.
    """
    steps = process.usual

    def in_steps(rows: pl.DataFrame) -> Floats:
        totals = elapsed(rows, "position") if "start_ns" in rows else rows.group_by("position").sum()
        return steps["step"].replace_strict(totals["position"], totals["duration_ns"], default=0).to_numpy()

    if (part := PART_NAMES.get(pattern)) and part not in process.unknown:
        rows = process.activities.filter(ROLE.is_in(PART_ROLES.get(part, []))).select("position", "name", "duration_ns")
        whole = column(steps, f"{part}_ns", pl.Float64)
        if rows.is_empty():
            return {part: whole}
    else:
        names = process.blocks["name"].unique()
        named = names.filter(search(names, pattern)).implode()
        rows = process.blocks.filter(pl.col("name").is_in(named), ~pl.col("within").is_in(named).fill_null(False))
        whole = in_steps(rows)
    times = {
        str(name): in_steps(of_name.drop("name"))
        for (name,), of_name in rows.partition_by("name", as_dict=True).items()
    }
    share = whole / np.maximum(sum(times.values()), 1)
    return {name: of_name * share for name, of_name in times.items()}


def unmatched(process: Process, asked: Asked) -> list[str]:
    """The patterns that match nothing in this process."""
    if isinstance(process, TimedProcess):
        return [pattern for pattern in (*dict(asked.faster), *asked.without) if not _timed(process, pattern)]
    assert isinstance(process, TracedProcess)
    on_host = [name for name in asked.without if name not in PART_NAMES]
    on_host += [pattern for pattern, _ in asked.faster if process.on_cpu]
    on_gpu = [pattern for pattern, _ in asked.faster if not process.on_cpu]
    return [
        *(pattern for pattern in on_gpu if not _matching_records(process.tree.records, pattern).any()),
        *(pattern for pattern in on_host if _matching_host(process, pattern).is_empty()),
    ]

"""Reduce an analysed trace to the small summary that reports and job analysis read."""

from collections.abc import Mapping

import msgspec
import polars as pl

from traceql.analysis import intervals
from traceql.analysis.intervals import END, LENGTH, START
from traceql.analysis.lexicon import any_of
from traceql.analysis.steps.process import Process
from traceql.analysis.steps.tiling import DURATION, IDLE
from traceql.analysis.steps.timed import UNKNOWN_IN_LOGS
from traceql.analysis.trace import Analysis
from traceql.model.names import Named, readable_name, search
from traceql.model.summary import (
    COUNTED,
    DIRECTIONS,
    PARTS,
    CollectiveRun,
    Digest,
    Finding,
    KernelTotal,
    ProcessDetail,
    ProcessSummary,
    StepSummary,
    TraceSummary,
)
from traceql.vocabulary import host
from traceql.model.wording import valid_unicode

_TOP_KERNELS = 5
_KEPT_STEPS = 200
_KEPT_COLLECTIVES = 2000


def digest(analysis: Analysis, findings: list[Finding]) -> Digest:
    meta, frames = analysis.meta, analysis.frames
    on_gpu = [process for process in analysis.processes if process.activity.gpu.height] or [analysis.main]
    processes = [
        ProcessSummary(
            pid=process.pid,
            rank=meta.rank if on_gpu == [process] else None,  # a launcher's rank is not that of its several workers
            devices=[device for device in process.activity.devices if device is not None],
            counts=_counts(process.activity.frames),
            steps=step_summary(process),
        )
        for process in analysis.processes
    ]
    copied = dict(frames["copies"].group_by("direction").agg(pl.sum("bytes")).rows())
    first, last = analysis.span
    summary = TraceSummary(
        path=valid_unicode(analysis.recording.path),
        format=meta.format,
        rank=meta.rank,
        world_size=meta.world_size,
        role=meta.role,
        complete=not any(finding.rule == "incomplete-capture" for finding in findings),
        frameworks=[framework.name for framework in analysis.lexicon.frameworks],
        gpus=meta.gpus,
        duration_ns=last - first,
        counts=_counts(frames),
        untimed=meta.untimed,
        kernel_time_ns=intervals.length(frames["kernels"]),
        gpu_busy_ns=sum(map(intervals.length, analysis.busy_by_device.values())),
        copy_bytes={direction: copied.get(direction, 0) for direction in DIRECTIONS},
        top_kernels=kernel_totals(frames["kernels"])[:_TOP_KERNELS],
        steps=processes[analysis.processes.index(analysis.main)].steps,
        processes=processes,
        findings=findings,
    )
    names = Named(frames["kernels"]).names.sort()
    patterns = (*analysis.settings.require_kernel, *analysis.settings.forbid_kernel)
    return Digest(
        summary,
        [_detail(process) for process in analysis.processes],
        steady_median_ns=median_ns(analysis.main.steady),
        period_ns=(meta.origin_ns + first, meta.origin_ns + last) if meta.origin_ns else None,
        kernel_matches={pattern: next(iter(names.filter(search(names, pattern))), None) for pattern in patterns},
    )


def _counts(frames: Mapping[str, pl.DataFrame]) -> dict[str, int]:
    return {name: frames[name].height for name in COUNTED}


def median_ns(steps: pl.DataFrame) -> int | None:
    return round(steps.select(DURATION.median()).item()) if steps.height else None


def step_summary(process: Process) -> StepSummary:
    markers, working = process.markers, process.working
    return StepSummary(
        pid=process.pid,
        marker=markers.label[:200] if markers else None,
        inferred=bool(markers and markers.inferred),
        count=process.steps.height,
        idle=int(process.steps["idle"].sum()),
        median_ns=median_ns(working) if process.has_steps else None,
        gpu_idle_ns=None if process.is_log else int(working["gpu_idle_ns"].sum()),
        breakdown_ns={part: int(working[f"{part}_ns"].sum()) for part in PARTS},
        unknown=UNKNOWN_IN_LOGS if process.is_log else [],
    )


def kernel_totals(kernels: pl.DataFrame) -> list[KernelTotal]:
    """By readable name, the longest first."""
    totals: dict[str, KernelTotal] = {}
    for name, count, total_ns in kernels.lazy().group_by("name").agg(pl.len(), LENGTH.sum()).collect().rows():
        label = readable_name(name or "")[:200]
        total = totals.setdefault(label, KernelTotal(label, 0, 0))
        total.count += count
        total.total_ns += total_ns
    return sorted(totals.values(), key=lambda total: (-total.total_ns, total.name))


def _detail(process: Process) -> ProcessDetail:
    first = process.steps.head(_KEPT_STEPS)
    runs, span_ns = _collective_runs(process)
    return ProcessDetail(
        step_ns=first.select(pl.when(~IDLE).then(DURATION)).to_series().to_list(),
        own_ns=first.select(pl.when(~IDLE).then(DURATION - pl.col("communication_ns"))).to_series().to_list(),
        collectives=msgspec.msgpack.encode(runs),
        collective_span_ns=span_ns,
    )


def _collective_runs(process: Process) -> tuple[list[CollectiveRun], int]:
    """The first collectives, and the working time that they fall in."""
    rows = process.activity.frames["kernels"].filter(pl.col("collective").is_not_null(), END.is_not_null())
    if rows.is_empty():
        return [], 0
    kept = rows.sort(START, maintain_order=True).head(_KEPT_COLLECTIVES)
    until = kept["end_ns"][-1] if kept.height < rows.height else process.windows["end_ns"][-1]
    span_ns = intervals.length(process.working.select(START.clip(upper_bound=until), END.clip(upper_bound=until)))
    step = process.step_of(process.activity.of_launch(kept, "start_ns"))
    names = process.steps["name"]
    # Ranks agree on a step's own number even when their captures began at different steps.
    numbered = search(names, any_of((host.PROFILER_STEP, host.PLAIN_STEP))).all() and names.n_unique() == len(names)
    kept = kept.with_columns(step=names.gather(step) if numbered else step.cast(pl.String))
    if process.has_steps and step.count():
        kept = kept.drop_nulls("step")
    group = pl.concat_str(pl.col("group", "group_ranks").cast(pl.String), separator=" ", ignore_nulls=True)
    kept = kept.with_columns(group=pl.when(pl.col("group").is_not_null()).then(group.str.head(60)))
    keys = ("group", "collective", "step", "bytes")
    return [CollectiveRun(*row) for row in kept.group_by(keys, maintain_order=True).agg(LENGTH).rows()], span_ns

"""Part of the capture is missing, so its totals are too low.

An error. traceql reports all that it could save, and `check` fails.

| Cause | The file shows | What to do |
|---|---|---|
| `damaged-file` | It is cut off, or some events or pages cannot be read | Let the profiler finish saving; check disk space and the copy |
| `records-dropped` | The profiler says that it dropped GPU records or stopped early | Record fewer steps, or raise the buffer |
| `steps-without-kernels` | Whole steps launch kernels and have no records, while others do | Add a warm-up step; record fewer steps |
| `lost-tail` | Launches go on after the last GPU record, for longer than both the longest launch lag and a tenth of the capture | Synchronise and stop the profiler before exit |

Launches during graph capture run nothing and do not count. Nor does work still under way when the capture stopped:
steps queued behind the last record, or "incomplete CUPTI events" that number under 1% of the kernels.
The warnings that healthy nsys captures carry ("Not all events might have been collected") are no finding.
"""

import re
from collections.abc import Iterator
from typing import Any

import polars as pl

from traceql.analysis import intervals
from traceql.analysis.tree.activity import IS_LAUNCHED_WORK
from traceql.analysis.intervals import START
from traceql.analysis.steps.process import Process
from traceql.analysis.trace import Analysis
from traceql.model.summary import Finding
from traceql.vocabulary.messages import RECORDS_LOST, UNFINISHED_RECORDS, first_message
from traceql.model.wording import duration, number_runs, plural, printable

_SMALLER = "record fewer steps, or raise the buffer (torch: ACTIVITIES_MAX_GPU_BUFFER_SIZE_MB in KINETO_CONFIG)"


def _error(cause: str, message: str, evidence: dict[str, Any], fix: str, pid: int | None = None) -> Finding:
    return Finding(
        rule="incomplete-capture", severity="error", cause=cause, pid=pid, message=message, evidence=evidence, fix=fix
    )


def check_trace(analysis: Analysis) -> Iterator[Finding]:
    meta = analysis.meta
    if meta.damage:
        saved = sum(frame.height for frame in analysis.frames.values())
        yield _error(
            "damaged-file",
            f"Part of the trace is lost: {printable('; '.join(meta.damage))}. {plural(saved, 'event')} could be read.",
            {"saved_events": saved, "lost_events": meta.lost_events, "lost_bytes": meta.lost_bytes},
            "Copy the file again, or record again with enough disk space and let the profiler finish saving.",
        )
    if said := first_message((text for text in meta.messages if not _only_unfinished(analysis, text)), RECORDS_LOST):
        yield _error(
            "records-dropped",
            f'The profiler lost GPU records: "{printable(said.rpartition(", ")[2] if "stopped early?" in said else said)}".',
            {"profiler_message": said},
            f"Synchronise before the capture stops; {_SMALLER}.",
        )


def _only_unfinished(analysis: Analysis, message: str) -> bool:
    """nsys also counts as dropped the few records of work that was under way when it stopped."""
    count = re.search(UNFINISHED_RECORDS, message)
    return count is not None and int(count[1]) < analysis.limits.unfinished_share * analysis.frames["kernels"].height


def check_process(analysis: Analysis, process: Process) -> Iterator[Finding]:
    if analysis.meta.sliced or not (analysis.frames["kernels"].height or analysis.frames["graphs"].height):
        return
    if (lost := process.steps.filter("lost")).height:
        launches = int(lost["launches"].sum())
        yield _error(
            "steps-without-kernels",
            f"{lost.height:,} of {plural(process.steps.height, 'step')} (at {number_runs(lost['step'])}) made "
            f"{plural(launches, 'launch call')} and the capture has none of those kernels.",
            {"lost_steps": lost.height, "lost_launches": launches},
            f"Give the profiler a warm-up step and synchronise before it stops; {_SMALLER}.",
            process.pid,
        )
    elif tail := lost_tail(analysis, process):
        tail_ns, launches = tail
        yield _error(
            "lost-tail",
            f"{plural(launches, 'launch call')} over the last {duration(tail_ns)} have no GPU records.",
            {"tail_ns": tail_ns, "lost_launches": launches},
            f"Synchronise and stop the profiler before the process exits or is killed; {_SMALLER}.",
            process.pid,
        )


def lost_tail(analysis: Analysis, process: Process) -> tuple[int, int] | None:
    """How long it went on launching after its last GPU record, and how often; None if that is within reason."""
    launches, gpu = process.activity.launches, process.activity.gpu
    if launches.is_empty():
        return None
    work = gpu.lazy().filter(IS_LAUNCHED_WORK)
    lag, last_linked = work.select(lag=(START - pl.col("launch_ns")).max(), last=pl.max("launch_ns")).collect().row(0)
    # An untimed kernel is still a record of its launch.
    last_record = max((intervals.hull(gpu) or (0, launches[0]))[1], last_linked or launches[0])
    tail_ns = launches[-1] - last_record
    if tail_ns <= max(lag or 0, process.limits.lost_tail_share * (analysis.span[1] - analysis.span[0])):
        return None
    return tail_ns, int((launches >= last_record).sum())


def is_complete(analysis: Analysis) -> bool:
    return not any(check_trace(analysis)) and not any(any(check_process(analysis, p)) for p in analysis.processes)

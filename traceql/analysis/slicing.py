"""Part of a recording, as a recording."""

from collections.abc import Iterable

import msgspec
import polars as pl

from traceql.analysis import intervals
from traceql.analysis.intervals import END, START
from traceql.analysis.trace import Analysis
from traceql.model.errors import UsageError
from traceql.model.recording import Recording
from traceql.model.frames import EVENT_FRAMES, GPU_FRAMES, HOST_FRAMES


def _with(analysis: Analysis, frames: dict[str, pl.DataFrame], first_step_start_ns: int | None = None) -> Recording:
    meta = msgspec.structs.replace(analysis.meta, sliced=True, untimed={}, first_step_start_ns=first_step_start_ns)
    return Recording(analysis.recording.path, meta, {**analysis.recording.frames, **frames})


def _clipped(rows: pl.DataFrame, start: int, end: int) -> pl.DataFrame:
    overlaps = (end > START) & ((start < END) | (start <= START))
    return rows.filter(overlaps).with_columns(START.clip(start, end), END.clip(start, end))


def _samples(analysis: Analysis, start: int, end: int) -> dict[str, pl.DataFrame]:
    return {"memory": analysis.recording["memory"].filter(pl.col("time_ns").is_between(start, end, closed="left"))}


def by_time(analysis: Analysis, start: int | None, end: int | None) -> Recording:
    """Events that straddle an edge are cut at it."""
    if analysis.meta.format == "log":
        raise UsageError("A log has no timeline; slice it by steps.")
    start, end = analysis.span[0] if start is None else start, analysis.span[1] + 1 if end is None else end
    if end <= start:
        raise UsageError(f"The slice from {start} to {end} ns is empty; the trace ends at {analysis.span[1]} ns.")
    frames = {name: _clipped(analysis.recording[name], start, end) for name in EVENT_FRAMES}
    return _with(analysis, frames | _samples(analysis, start, end))


def by_steps(analysis: Analysis, wanted: Iterable[int]) -> Recording:
    """Consecutive steps, by position, with the work that they launched."""
    count, positions = analysis.main.steps.height, sorted(set(wanted))
    if not positions or positions[0] < 0 or positions[0] >= count:
        raise UsageError(
            f"The trace has {count} steps, numbered from 0; choose among those, or name a range with --step."
        )
    first, last = positions[0], min(positions[-1], count - 1)
    if positions[-1] - first + 1 != len(positions):
        raise UsageError("Steps tile the timeline, so a slice takes consecutive ones; slice each run by itself.")
    if analysis.meta.format == "log":
        kept = analysis.main.steps["step"][first : last + 1].implode()
        return _with(analysis, {"timers": analysis.recording["timers"].filter(pl.col("position").is_in(kept))})
    windows, whole = {}, analysis.main.steps[first : last + 1]
    for process in analysis.processes:
        steps = process.steps[first : last + 1] if process.steps.height > first else whole
        windows[process.pid] = steps.select(
            start_ns=pl.first("host_start_ns"), end_ns=pl.last("host_start_ns") + pl.last("host_ns")
        )
    span = (whole["start_ns"][0], whole["end_ns"][-1])
    return _with(analysis, _launched_in(analysis, windows, span), span[0] if len(windows) == 1 else None)


def by_range(analysis: Analysis, pattern: str) -> Recording:
    """The ranges that match, with what happened inside them and the work that they launched."""
    windows = {p.pid: intervals.union(p.activity.annotations(pattern)) for p in analysis.processes}
    span = intervals.hull(*windows.values())
    if span is None:
        raise UsageError(f"No range matches {pattern!r}; the `ranges` frame lists their names.")
    return _with(analysis, _launched_in(analysis, windows, span))


def _launched_in(
    analysis: Analysis, windows: dict[int | None, pl.DataFrame], span: tuple[int, int]
) -> dict[str, pl.DataFrame]:
    parts: dict[str, list[pl.DataFrame]] = {name: [] for name in EVENT_FRAMES}
    for process in analysis.processes:
        own, frames = windows[process.pid], process.activity.frames
        for name in HOST_FRAMES:
            parts[name].append(frames[name].filter(intervals.containing(own, frames[name]["start_ns"]).is_not_null()))
        for name in GPU_FRAMES:
            launch = process.activity.of_launch(frames[name], "start_ns")
            ran_inside = launch.is_null() & frames[name]["start_ns"].is_between(*span, closed="left")
            parts[name].append(frames[name].filter(intervals.containing(own, launch).is_not_null() | ran_inside))
    return {name: pl.concat(pieces) for name, pieces in parts.items()} | _samples(analysis, *span)

"""Impossible times become null, so that their rows are still counted and can bend nothing."""

import polars as pl

from traceql.model.frames import EVENT_FRAMES, GPU_FRAMES, TIME_COLUMNS
from traceql.model.metadata import Metadata

_SECOND = 10**9
_HOUR = 3600 * _SECOND
_FARTHEST = 30 * 24 * _HOUR
_EPOCH_FROM_NS = 10**18  # 2001: an earlier time counts from boot or from the profiler's start
START, END = pl.col("start_ns"), pl.col("end_ns")


def from_zero(
    frames: dict[str, pl.DataFrame], meta: Metadata, base_ns: int | None = None
) -> tuple[dict[str, pl.DataFrame], int]:
    """Times from the first event, and that event's own time. Sets `untimed` and `origin_ns`."""
    frames, meta.untimed = without_impossible_times(frames, may_start_early=False)
    starts = [frames[name]["start_ns"].min() for name in EVENT_FRAMES if name in frames]
    zero = min((start for start in starts if isinstance(start, int)), default=0)
    meta.origin_ns = zero if zero >= _EPOCH_FROM_NS else base_ns and base_ns + zero
    return {name: frame.with_columns(pl.col(TIME_COLUMNS) - zero) for name, frame in frames.items()}, zero


def without_impossible_times(
    frames: dict[str, pl.DataFrame], *, may_start_early: bool
) -> tuple[dict[str, pl.DataFrame], dict[str, int]]:
    """The frames, and how many rows of each lack a time. With `may_start_early` an event can straddle time zero."""
    events = {name: frames[name] for name in EVENT_FRAMES if name in frames and frames[name].height}
    if not events:
        return frames, {}
    first, last = _bulk(list(events.values()))
    slack = max(last - first, _SECOND)
    untimed, frames = {}, dict(frames)
    for name, frame in events.items():
        # Zero is a real time only on a clock that starts with the capture.
        anchor = START if name in GPU_FRAMES else END.fill_null(START)
        early = START.is_between(max(-slack if may_start_early else 0, first - _FARTHEST), 0) & (
            anchor >= first - slack
        )
        if name in GPU_FRAMES:
            early &= END > 0
        start_fits = ((START > 0) & START.is_between(first, last)) | early
        end_fits = start_fits & END.is_between(START, last + max(_HOUR, slack))
        if count := frame.height - frame.select(end_fits.sum()).item():
            untimed[name] = count
            frames[name] = frame.with_columns(pl.when(start_fits).then(START), pl.when(end_fits).then(END))
    return frames, untimed


def _bulk(frames: list[pl.DataFrame]) -> tuple[int, int]:
    """The first and last start among those within reach of the median."""
    stride = max(1, sum(frame.height for frame in frames) // 10_000)
    sample = pl.concat([frame["start_ns"].gather_every(stride) for frame in frames])
    sample = sample.filter(sample > 0).sort()
    middle = sample[len(sample) // 2] if len(sample) else 0
    near = pl.when(START.is_between(max(1, middle - _FARTHEST), min(middle + _FARTHEST, 2**63 - 1))).then(START)
    bounds = pl.concat([frame.select(first=near.min(), last=near.max()) for frame in frames])
    first, last = bounds.select(pl.col("first").min(), pl.col("last").max()).row(0)
    return first or 0, min(last or 0, 2**62)

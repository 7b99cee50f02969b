"""The calls and records of the steps that are replayed, as arrays."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from traceql.analysis.arrays import NONE, Flags, Floats, Ints, at, last_before, last_until, position_among, runs
from traceql.analysis.replay.graph import Role
from traceql.analysis.steps.activities import on_threads
from traceql.analysis.steps.traced import TracedProcess
from traceql.analysis.timeline import intervals
from traceql.analysis.timeline.intervals import END, LENGTH, START
from traceql.analysis.tree.activity import IS_COMPUTE, IS_COPY, IS_LAUNCHED_WORK, KIND
from traceql.analysis.tree.collectives import working_times
from traceql.model.limits import CLOCK_SKEW_NS, HOST_SLACK_NS, LAUNCH_LATENCY_US
from traceql.model.names import Named, matches
from traceql.vocabulary import host

MARKERS = -(2**62)  # as a thread's id
_HOST_DEVICE = -2  # as a device: collectives that run on the CPU
_FIRST_LAUNCHES = 64  # the queue is seldom full as a capture opens, so these show what a launch call costs
_CLOSING_SHARE = 0.1  # of a range; if it goes on for longer, the loop was waiting for something else
_RELEASED_WITHIN_NS = 200_000  # a call that waited for the driver's lock returns this soon after the one that had it


class Kind(IntEnum):
    """Of a call. Where a name fits several, the first counts."""

    DEVICE_SYNC = 0
    EVENT_SYNC = 1
    STREAM_SYNC = 2
    EVENT_RECORD = 3
    EVENT_WAIT = 4
    COPY = 5
    OTHER = 6
    HOST_WAIT = 7  # for a collective on the CPU
    MARKER = 8


_PATTERNS = {
    Kind.DEVICE_SYNC: host.DEVICE_SYNC,
    Kind.EVENT_SYNC: host.EVENT_SYNC,
    Kind.STREAM_SYNC: host.SYNC_CALL,
    Kind.EVENT_RECORD: host.EVENT_RECORD,
    Kind.EVENT_WAIT: host.EVENT_WAIT,
    Kind.COPY: host.BLOCKING_COPY,
}


class Calls(NamedTuple):
    """Sorted by start."""

    start: Floats
    end: Floats
    tid: Ints
    kind: Ints
    row: Ints
    correlation: Ints
    holder: Ints  # the call of another thread that held this one up, or NONE


class Records(NamedTuple):
    """Sorted by lane, and there by start."""

    start: Floats
    end: Floats
    lane: Ints
    device: Ints
    stream: Ints
    role: Ints
    row: Ints
    collective: Ints
    call: Ints
    extends_step: Flags
    is_upload: Flags
    blocks: Flags  # its call


class Usual(NamedTuple):
    """What this machine takes, in nanoseconds, where nothing has to wait."""

    launch: float  # a launch call
    latency: float  # from its return to its record
    between: float  # from one queued record to the next
    most_latency: float


@dataclass(frozen=True)
class Events:
    calls: Calls
    event_calls: Calls  # those that record an event or make a stream wait for one; they are no nodes
    records: Records
    earlier: pl.DataFrame  # records that were launched before the first step, and not over by then
    syncs: pl.DataFrame
    usual: Usual
    begin: float  # of the first step
    is_loop: bool  # otherwise it is a window over the GPU's work, which runs once

    @cached_property
    def lanes(self) -> list[slice]:
        return runs(self.records.lane)

    @cached_property
    def launched(self) -> Floats:
        """When each record was handed over. One with no recorded launch was, by the time that the next was."""
        records, calls = self.records, self.calls
        times = np.where(records.call < 0, np.maximum(records.start, calls.start[0]), calls.start[records.call])
        for lane in self.lanes:
            soonest = np.minimum.accumulate(times[lane][::-1])[::-1]
            times[lane] = np.maximum.accumulate(np.where(records.call[lane] < 0, soonest, times[lane]))
        return times


def events_of(process: TracedProcess, steps: pl.DataFrame) -> Events:
    activity, begin = process.activity, steps["start_ns"][0]
    markers = [*steps["host_start_ns"], steps["host_start_ns"][-1] + steps["host_ns"][-1]]
    first, last, launch = markers[0], markers[-1], pl.col("launch_ns")
    is_own = launch.is_between(first, last, closed="left").fill_null(START.is_between(begin, steps["end_ns"][-1]))
    is_earlier = (END > first) & (launch < first).fill_null(START < begin)
    gpu = activity.gpu.lazy().with_row_index("row").filter(END.is_not_null(), is_own | is_earlier).collect()
    earlier, gpu = gpu.filter(is_earlier), gpu.filter(~is_earlier)
    gpu = gpu.with_columns(END.clip(upper_bound=pl.max_horizontal(START, steps["end_ns"][-1])))
    most_ns = LAUNCH_LATENCY_US(process.limits) * 1000
    on_cpu = _on_cpu(process, first, last)
    every = _api_calls(process, gpu, first, last, most_ns)
    is_event = pl.col("kind").is_in([int(Kind.EVENT_RECORD), int(Kind.EVENT_WAIT)]) & ~pl.col("is_needed")
    others = every.filter(~is_event)
    extra = [
        *_waiting_ranges(process, every, first, last),
        *_polling(process, every, first, last),
        *_cpu_collectives(process, on_cpu),
    ]
    calls, call_of = _outermost([pl.DataFrame({"start_ns": markers}).with_columns(_MARKER), others, *extra], most_ns)
    calls = _ended_by(calls, np.array(markers, dtype=np.float64))
    records = _records(process, gpu, on_cpu, call_of)
    syncs = activity.frames["syncs"].drop_nulls("correlation").filter(START.is_between(first, steps["end_ns"][-1]))
    usual = _usual(process, calls, records, most_ns)
    return Events(
        calls,
        _as_calls(every.filter(is_event).sort(START)),
        records,
        earlier,
        syncs,
        usual,
        float(begin),
        process.has_steps,
    )


_MARKER = (START.alias("end_ns"), pl.lit(MARKERS).alias("tid"), pl.lit(int(Kind.MARKER)).alias("kind"))


def column(rows: pl.DataFrame, name: str, dtype: type[pl.DataType] = pl.Int64) -> NDArray[Any]:
    """With NONE for a null."""
    if (values := rows.get_column(name, default=None)) is None:
        return np.full(rows.height, NONE)
    values = values if values.dtype == dtype else values.cast(dtype)
    result: NDArray[Any] = (values.fill_null(NONE) if values.null_count() else values).to_numpy()
    return result


def times_of(rows: pl.DataFrame) -> tuple[Floats, Floats]:
    return column(rows, "start_ns", pl.Float64), column(rows, "end_ns", pl.Float64)


def _as_calls(rows: pl.DataFrame) -> Calls:
    return Calls(*times_of(rows), *(column(rows, name) for name in Calls._fields[2:]))


def _api_calls(process: TracedProcess, gpu: pl.DataFrame, first: int, last: int, most_ns: float) -> pl.DataFrame:
    """Those that launch, wait, mark a stream, or hold each other up. The rest is the host's work between them."""
    frame = process.activity.api_calls.frame.select("name", START, END, "tid", "correlation")
    rows = frame.select(row=pl.arg_where(START.is_between(first, last, closed="left"))).to_series()
    calls = frame[rows].with_columns(rows).drop_nulls("end_ns")
    named = Named(calls)
    kind = pl.coalesce(pl.when(named.mask(pattern)).then(int(kind)) for kind, pattern in _PATTERNS.items())
    is_needed = np.isin(column(calls, "row"), column(gpu, "launch"))
    holder = _holders(_as_calls(calls), most_ns)
    is_needed[holder >= 0] = is_needed[holder[holder >= 0]] = True
    calls = calls.with_columns(kind=kind, is_needed=pl.Series(is_needed)).drop("name")
    return calls.filter(pl.col("kind").is_not_null() | pl.col("is_needed")).with_columns(
        pl.col("kind").fill_null(int(Kind.OTHER))
    )


def _holders(calls: Calls, most_ns: float) -> Ints:
    """A long call that returns just after a long call of another thread did was waiting for the driver's lock."""
    holder = np.full(len(calls.start), NONE)
    long = np.flatnonzero(calls.end - calls.start > 2 * most_ns)
    long = long[np.argsort(calls.end[long], kind="stable")]
    before, after = long[:-1], long[1:]
    is_held = (
        (calls.tid[before] != calls.tid[after])
        & (calls.start[before] <= calls.start[after] + most_ns)
        & (
            calls.end[after] - calls.end[before]
            < np.minimum(_RELEASED_WITHIN_NS, calls.end[before] - calls.start[after])
        )
    )
    holder[after[is_held]] = before[is_held]
    return holder


def _waiting_ranges(process: TracedProcess, calls: pl.DataFrame, first: int, last: int) -> list[pl.DataFrame]:
    waits = process.activity.annotations(host.WAITING_RANGE)
    if waits.is_empty():
        return []
    waits = intervals.outermost(on_threads(waits, process.threads))
    within = intervals.count_in(on_threads(calls, waits["tid"].unique().to_list())["start_ns"], waits)
    waits = waits.filter(START >= first, END <= last, within == 0)
    return [waits.select(START, END, "tid", kind=int(Kind.DEVICE_SYNC))]


def _polling(process: TracedProcess, calls: pl.DataFrame, first: int, last: int) -> list[pl.DataFrame]:
    """Each is a wait for the thread's last launch, and must be over by its next."""
    if process.activity.polling.is_empty():
        return []
    waits = process.activity.polling.filter(START >= first, END <= last).sort(START)
    launches = calls.filter("is_needed").select(pl.col("tid").cast(waits["tid"].dtype), next_ns=START).sort("next_ns")
    waits = waits.join_asof(
        launches, left_on="start_ns", right_on="next_ns", by="tid", strategy="forward", check_sortedness=False
    )
    return [waits.select(START, "tid", end_ns=pl.min_horizontal(END, "next_ns"), kind=int(Kind.STREAM_SYNC))]


def _on_cpu(process: TracedProcess, first: int, last: int) -> pl.DataFrame:
    """gloo's collectives. Its thread can close a range just after the waiting loop went on, which is the true end."""
    rows = process.collectives.with_row_index("collective_row")
    rows = rows.filter(pl.col("row").is_null(), START.is_between(first, last, closed="left"))
    if rows.is_empty():
        return rows
    idle = intervals.gaps(working_times(process.activity, process.threads))
    just_before = rows.select(
        END - (LENGTH * _CLOSING_SHARE).cast(pl.Int64).clip(upper_bound=HOST_SLACK_NS)
    ).to_series()
    went_on = idle["end_ns"][intervals.containing(idle, just_before)]
    return rows.with_columns(end_ns=pl.min_horizontal(END, went_on, last))


def _cpu_collectives(process: TracedProcess, collectives: pl.DataFrame) -> list[pl.DataFrame]:
    """gloo makes no API call. The loop hands a collective over as it begins, and waits if it runs nothing meanwhile."""
    if collectives.is_empty():
        return []
    busy = working_times(process.activity, process.threads)
    (starts, ends), tid = times_of(collectives), (process.threads or [0])[0]
    named = times_of(process.activities)[1]  # such as loading a batch
    moments = np.sort(np.concatenate([starts, ends, times_of(busy)[1], named]))
    since = np.maximum(at(moments, last_before(moments, ends)), starts)
    waits = collectives.select(END, start_ns=pl.Series(since).cast(pl.Int64), tid=tid, kind=int(Kind.HOST_WAIT))
    launches = collectives.select(START, "collective_row", end_ns=START, tid=tid, kind=int(Kind.OTHER))
    return [launches, waits.filter(~intervals.within(busy, collectives["end_ns"] - 1))]


def _outermost(parts: list[pl.DataFrame], most_ns: float) -> tuple[Calls, pl.DataFrame]:
    """A driver call within a runtime call is part of it. Also gives every row with the `call` that it is part of."""
    rows = pl.concat((part.cast(pl.Int64) for part in parts), how="diagonal")
    reached = END.cum_max().shift(1).over("tid")
    is_marker = pl.col("tid").eq_missing(MARKERS)
    rows = rows.sort(START, is_marker, LENGTH == 0, END, descending=[False, True, True, True], maintain_order=True)
    rows = rows.with_columns(is_outer=((START >= reached) | (END > reached)).fill_null(True), reached=reached)
    number = pl.when("is_outer").then(pl.col("is_outer").cum_sum() - 1)
    rows = rows.with_columns(call=number).with_columns(pl.col("call").forward_fill().over("tid"))
    calls = _as_calls(rows.filter("is_outer"))
    return calls._replace(holder=_holders(calls, most_ns)), rows


def _ended_by(calls: Calls, markers: Floats) -> Calls:
    """Rounding can put a call's end just after the next marker, which would then seem not to have waited for it."""
    marker = at(markers, last_before(markers, calls.end), -np.inf)
    return calls._replace(
        end=np.where((calls.start < marker) & (calls.end - marker <= CLOCK_SKEW_NS), marker, calls.end)
    )


def _records(process: TracedProcess, gpu: pl.DataFrame, on_cpu: pl.DataFrame, call_of: pl.DataFrame) -> Records:
    role = pl.when(KIND == "collective").then(int(Role.COMMUNICATION)).when(IS_COPY & ~IS_COMPUTE).then(int(Role.COPY))
    numbered = process.collectives.select("row").with_row_index("collective")
    is_awaited_copy = np.isin(column(gpu, "row"), column(process.activity.blocking_copies, "row"))
    rows = gpu.select(
        START,
        END,
        "device",
        "stream",
        "row",
        role=role.otherwise(int(Role.COMPUTE)),
        call=_look_up(call_of, "row", "call", column(gpu, "launch")),
        collective=_look_up(numbered, "row", "collective", column(gpu, "row")),
        extends_step=IS_LAUNCHED_WORK | (not process.has_steps),
        is_upload=matches(gpu["name"], host.UPLOAD) & IS_COPY,
        blocks=(IS_LAUNCHED_WORK & process.activity.launches_block) | pl.Series(is_awaited_copy),
    )
    if on_cpu.height:
        call = _look_up(call_of, "collective_row", "call", column(on_cpu, "collective_row"))
        host_calls = on_cpu.select(
            START, END, call=call, collective="collective_row", stream="lane", device=_HOST_DEVICE
        )
        rows = pl.concat([rows, host_calls.with_columns(role=int(Role.COMMUNICATION))], how="diagonal_relaxed")
    rows = rows.sort("device", "stream", START, "call").with_columns(lane=pl.struct("device", "stream").rle_id())
    numbers = (column(rows, name) for name in Records._fields[2:-3])
    return Records(*times_of(rows), *numbers, *(column(rows, name) > 0 for name in Records._fields[-3:]))


def _look_up(table: pl.DataFrame, key: str, value: str, wanted: Ints) -> pl.Series:
    table = table.select(key, value).drop_nulls(key)
    return pl.Series(at(column(table, value), position_among(column(table, key), wanted)), dtype=pl.Int64)


def _usual(process: TracedProcess, calls: Calls, records: Records, most_ns: float) -> Usual:
    def median(values: Floats, otherwise: float) -> float:
        return float(np.median(values)) if len(values) else otherwise

    activity, is_kernel = process.activity, (records.role != Role.COPY) & (records.call >= 0) & (records.row >= 0)
    opening = activity.gpu.lazy().filter(IS_LAUNCHED_WORK).select("launch").head(_FIRST_LAUNCHES).collect()
    at_first = (activity.of_launch("end_ns", opening) - activity.of_launch("start_ns", opening)).drop_nulls()
    # A call that waits for its record has handed it over by the time that it starts.
    returned = np.minimum(calls.end[records.call], np.where(records.blocks, records.start, np.inf))
    lengths = (returned - calls.start[records.call])[is_kernel]
    before = np.where(records.lane == np.roll(records.lane, 1), np.roll(records.end, 1), -np.inf)
    before[:1] = -np.inf
    latency, between = records.start - returned, records.start - before
    ends = np.sort(records.end)
    may_have_waited = last_until(ends, records.start) > last_until(ends, before)  # for another stream
    was_queued = is_kernel & (before > returned + most_ns / 2) & ~may_have_waited
    return Usual(
        launch=min(median(at_first.to_numpy(), most_ns), median(lengths, most_ns), most_ns),
        latency=median(latency[is_kernel & (before < returned - CLOCK_SKEW_NS) & (latency <= most_ns)], 0),
        between=max(median(between[was_queued & (between <= most_ns)], 0), 0),
        most_latency=most_ns,
    )

"""Build the graph of consecutive steps, such that each node's recorded start is explained by what it waited for."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from traceql.analysis.arrays import NONE, Floats, Ints, at, last_before, last_until, running_max
from traceql.analysis.replay.events import MARKERS, Events, Kind, events_of, times_of
from traceql.analysis.replay.graph import Edges, Graph, Role, joined, no_lag, sorted_graph
from traceql.analysis.replay.queue import launch_queue
from traceql.analysis.replay.waits import WAKES_WITHIN_NS, Waits
from traceql.analysis.steps.traced import TracedProcess
from traceql.model.limits import CLOCK_SKEW_NS

Nodes = dict[str, NDArray[Any]]
_SAME_MOMENT_NS = 100  # the host goes on this exactly as the GPU runs dry only if it waited for that
_WORK, _ISSUE, _RETURN = range(3)  # a call's nodes


def build_graph(process: TracedProcess, steps: pl.DataFrame) -> Graph:
    """`steps` have the times that `TracedProcess.steps` has."""
    return _Builder(events_of(process, steps), steps, process.threads).graph()


def _nodes(count: int, **columns: NDArray[Any] | float) -> Nodes:
    """`time` and `tie` put the nodes in order."""
    defaults = {"row": NONE, "collective": NONE, "step": NONE, "cost": 0.0, "delay": 0.0, "hold": 0.0}
    return {name: np.broadcast_to(values, count) for name, values in (defaults | columns).items()}


class _Builder:
    """Nodes are numbered as they are made: records, their lanes' heads, the host's nodes, and then the rest."""

    def __init__(self, events: Events, steps: pl.DataFrame, threads: list[int] | None) -> None:
        self._events, self._calls, self._records, self._usual = events, events.calls, events.records, events.usual
        self._steps, self._waits = steps, Waits(events)
        calls = events.calls
        self._markers = np.flatnonzero(calls.kind == Kind.MARKER)
        self._step = np.clip(np.cumsum(calls.kind == Kind.MARKER) - 1, 0, steps.height - 1)
        self._tids, self._thread = np.unique(calls.tid, return_inverse=True)
        self._in_foreground = np.isin(self._tids, self._tids if threads is None else [MARKERS, *threads])
        self._first = np.full(len(calls.start), NONE)  # each call's first record
        by_start = np.argsort(-events.records.start, kind="stable")
        by_start = by_start[events.records.call[by_start] >= 0]
        self._first[events.records.call[by_start]] = by_start
        self._awaits_own_work = at(events.records.blocks, self._first, 0) > 0
        is_sync = (self._first < 0) & ((calls.kind <= Kind.STREAM_SYNC) | (calls.kind == Kind.HOST_WAIT))
        is_call = ~is_sync & (calls.kind != Kind.MARKER)
        self._has = np.column_stack([np.ones_like(is_call), is_call, is_sync | self._awaits_own_work])
        self._node = np.cumsum(self._has).reshape(-1, 3) - 1 + len(self._waits.ends)  # an absent one is the one before
        self._start, self._end = np.zeros(self._has.shape), np.zeros(self._has.shape)

    def graph(self) -> Graph:
        to_host = self._time_calls()
        handovers = self._time_work()
        streams, to_streams = self._streams()
        lanes, threads = len(self._events.lanes), len(self._tids)
        opening = np.append(np.full(threads, self._calls.start[0]), self._events.begin)
        heads = _nodes(
            threads + 1,
            lane=lanes + np.arange(threads + 1),
            role=Role.HEAD,
            start=opening,
            end=opening,
            time=-np.inf,
            tie=0,
        )
        parts = [*streams, self._host(), heads]
        step_ends, to_ends = self._step_ends(sum(len(part["lane"]) for part in parts), lanes + threads)
        nodes = {name: np.concatenate([part[name] for part in (*parts, step_ends)]) for name in heads}
        in_order = np.lexsort((nodes.pop("tie"), nodes.pop("time")))
        nodes["order"] = np.empty_like(in_order)
        nodes["order"][in_order] = np.arange(len(in_order))
        runs_kernels = np.bincount(self._records.lane, self._records.role != Role.COPY, lanes) > 0
        sets_pace = np.concatenate([runs_kernels, self._in_foreground, [True]])
        return sorted_graph(nodes, joined(to_host, handovers, to_streams, to_ends), sets_pace, drains=self._drains())

    def _before(self, records: Ints) -> Ints:
        """What comes before each record on its lane."""
        lane = self._records.lane
        return np.where((records > 0) & (lane[records - 1] == lane[records]), records - 1, len(lane) + lane[records])

    def _time_calls(self) -> Edges:
        """Part each call into waiting and work, and say what it waited for."""
        calls, records, usual, ends, node = self._calls, self._records, self._usual, self._waits.ends, self._node
        held = np.flatnonzero(calls.holder >= 0)
        start = calls.start.copy()
        start[held] = calls.end[calls.holder[held]]
        queue = launch_queue(self._events, ~self._awaits_own_work & (calls.holder < 0))
        start = np.where(queue.was_blocked, np.maximum(start, calls.end - usual.launch), start)
        issued = np.where(self._has[:, _ISSUE], calls.end, start)
        blocking = np.flatnonzero(self._awaits_own_work)
        first = self._first[blocking]
        is_staging = records.is_upload[first] & (ends[self._before(first)] <= start[blocking])  # into a pinned buffer
        until_begun = is_staging | (records.role[first] != Role.COPY)
        handed = np.minimum(calls.end[blocking], np.where(until_begun, np.inf, start[blocking] + usual.launch))
        issued[blocking] = np.maximum(start[blocking], np.minimum(records.start[first], handed))
        awaited, waiting = self._waits.of_blocking_calls()
        own_work = np.flatnonzero(records.blocks & (records.call >= 0))
        awaited, waiting = np.concatenate([awaited, own_work]), np.concatenate([waiting, records.call[own_work]])
        awaited, waiting = awaited[self._has[waiting, _RETURN]], waiting[self._has[waiting, _RETURN]]
        ready = np.where(
            calls.end + CLOCK_SKEW_NS >= self._events.begin, np.maximum(issued, self._events.begin), issued
        )
        np.maximum.at(ready, waiting, ends[awaited])
        self._start[:, _ISSUE], self._start[:, _RETURN] = start, np.minimum(ready, calls.end)
        self._end[:, _WORK], self._end[:, _ISSUE], self._end[:, _RETURN] = calls.start, issued, calls.end
        queued = np.flatnonzero(queue.awaited >= 0)
        lag = np.where(queue.was_blocked[queued], np.maximum(start[queued] - ends[queue.awaited[queued]], 0), 0)
        return joined(
            no_lag(awaited, node[waiting, _RETURN]),
            no_lag(node[calls.holder[held], _RETURN], node[held, _WORK] + 1),
            Edges(queue.awaited[queued], node[queued, _ISSUE], lag),
        )

    def _time_work(self) -> Edges:
        """Work begins where the thread's last call ended, or where another thread handed over, as autograd's does."""
        calls, node, thread = self._calls, self._node, self._thread
        by_thread = np.argsort(thread, kind="stable")
        reached = running_max(self._end[by_thread].ravel(), np.repeat(thread[by_thread], 3)).reshape(-1, 3)
        self._end[by_thread] = reached
        since = np.empty(len(thread))
        since[by_thread] = np.where(
            np.diff(thread[by_thread], prepend=NONE) == 0, np.roll(reached[:, -1], 1), calls.start[0]
        )
        leading = np.flatnonzero(self._in_foreground[thread])
        points, times = node[leading][:, [_WORK, _RETURN]].ravel(), self._end[leading][:, [_WORK, _RETURN]].ravel()
        in_turn = np.lexsort((points, times))
        points, times, owners = points[in_turn], times[in_turn], np.repeat(thread[leading], 2)[in_turn]
        latest = last_before(times + 1j * points, self._end[:, _WORK] + 1j * node[:, _WORK])  # by time, then by node
        takes_over = np.flatnonzero((latest >= 0) & (owners[latest] != thread) & (times[latest] >= since))
        since[takes_over] = times[latest[takes_over]]
        drained = self._waits.just_before(calls.start, _SAME_MOMENT_NS)
        dry_at = at(self._waits.ends, drained, -np.inf)
        waited = np.flatnonzero((dry_at - since > self._usual.most_latency) & (dry_at <= calls.start))
        since[waited] = dry_at[waited]
        self._start[:, _WORK] = since
        return joined(
            no_lag(points[latest[takes_over]], node[takes_over, _WORK]), no_lag(drained[waited], node[waited, _WORK])
        )

    def _host(self) -> Nodes:
        call, slot = np.nonzero(self._has)
        end = self._end[call, slot]
        start, hold = np.minimum(self._start[call, slot], end), np.zeros(len(call))
        cost = end - start
        if not self._events.is_loop:  # the window is the GPU's, so the host counts only within it
            begin, last = self._events.begin, self._steps["end_ns"][-1]
            cost, hold[0] = np.clip(end, begin, last) - np.clip(start, begin, last), max(start[0] - begin, 0)
        return _nodes(
            len(call),
            lane=len(self._events.lanes) + self._thread[call],
            role=Role.WORK + slot,
            # The work that leads up to a marker is the step's before it.
            step=np.maximum(
                np.cumsum(self._calls.kind == Kind.MARKER)[call] - 1 - (self._calls.kind[call] == Kind.MARKER), 0
            ),
            row=np.where(slot == _WORK, NONE, self._calls.row[call]),
            start=start,
            end=end,
            cost=cost,
            hold=hold,
            time=end,
            tie=self._node[call, slot],
        )

    def _streams(self) -> tuple[list[Nodes], Edges]:
        """A record that starts before the last one is over, as with programmatic launch, costs only what it adds."""
        records, usual, ends = self._records, self._usual, self._waits.ends
        count, lanes = len(records.end), len(self._events.lanes)
        end = running_max(records.end, records.lane)
        before = np.concatenate([end, ends[count:]])[self._before(np.arange(count))]
        start = np.maximum(records.start, before)
        linked = np.flatnonzero(records.call >= 0)
        issue, issued = self._node[records.call, _ISSUE], self._end[records.call, _ISSUE]
        delay = np.minimum(usual.between, start - before)
        since_issue = np.maximum(start, self._start[records.call, _ISSUE]) - issued
        launches = Edges(issue[linked], linked, np.minimum(usual.latency, since_issue[linked]))
        ready = before + delay
        ready[linked] = np.maximum(ready[linked], issued[linked] + launches.lag)
        awaited, waiting = self._event_waits(start, ready, issued)
        events = Edges(awaited, waiting, np.clip(start[waiting] - ends[awaited], 0, usual.between))
        np.maximum.at(ready, waiting, ends[awaited] + events.lag)
        # Ordinary jitter belongs to whatever was last; a longer wait has no known cause.
        excess = np.where((records.call >= 0) | (not self._events.is_loop), np.maximum(start - ready, 0), 0)
        excess[(start >= self._events.begin) & (ready < self._events.begin)] = 0
        jitter = np.where(excess <= usual.most_latency, excess, 0)
        delay += jitter * (before + delay >= ready)
        launches.lag[:] += jitter[linked] * (issued[linked] + launches.lag >= ready[linked])
        events.lag[:] += jitter[waiting] * (ends[awaited] + events.lag >= ready[waiting])
        time = running_max(np.where(records.call >= 0, issued, self._events.launched), records.lane)
        nodes_made = _nodes(
            count,
            lane=records.lane,
            role=records.role,
            step=self._step_of_records(),
            row=records.row,
            collective=records.collective,
            start=start,
            end=end,
            cost=np.maximum(end - start, 0),
            delay=delay,
            hold=excess - jitter,
            time=time,
            tie=running_max(np.where(records.call >= 0, issue, 0) + _fractions(start), records.lane),
        )
        heads = _nodes(
            lanes, lane=np.arange(lanes), role=Role.HEAD, start=ends[count:], end=ends[count:], time=-np.inf, tie=0
        )
        return [nodes_made, heads], joined(launches, events)

    def _event_waits(self, start: Floats, ready: Floats, issued: Floats) -> tuple[Ints, Ints]:
        """Those that calls show, and then records that start late, just as one on another stream ends."""
        awaited, waiting = self._waits.between_streams()
        ends, ready = self._waits.ends, ready.copy()
        np.maximum.at(ready, waiting, ends[awaited] + self._usual.between)
        late = np.flatnonzero(start - max(self._usual.latency, 2 * CLOCK_SKEW_NS) > ready)
        other = self._waits.just_before(start[late], WAKES_WITHIN_NS)
        fits = (other >= 0) & (other != late) & (ends[other] > issued[late])
        fits &= self._events.launched[other] <= self._events.launched[late]
        return np.concatenate([awaited, other[fits]]), np.concatenate([waiting, late[fits]])

    def _step_of_records(self) -> Ints:
        markers = self._calls.start[self._markers]
        return np.clip(last_until(markers, self._events.launched), 0, self._steps.height - 1)

    def _step_ends(self, first_node: int, lane: int) -> tuple[Nodes, Edges]:
        """A step ends with the next marker, and with the last record that it launched on each stream."""
        records, step, count = self._records, self._step_of_records(), self._steps.height
        ends, closing = times_of(self._steps)[1], self._markers[1:]
        extending = np.flatnonzero(records.extends_step & (records.end <= ends[step]) & (records.call >= 0))
        extending = extending[
            (np.diff(step[extending], append=NONE) != 0) | (np.diff(records.lane[extending], append=NONE) != 0)
        ]
        nodes = _nodes(
            count,
            lane=lane,
            role=Role.STEP_END,
            step=np.arange(count),
            start=ends,
            end=ends,
            time=np.inf,
            tie=np.arange(count),
        )
        sources = np.concatenate([self._node[closing, _WORK], extending])
        return nodes, no_lag(sources, first_node + np.concatenate([np.arange(count), step[extending]]))

    def _drains(self) -> bool:
        """The last pass can lack the sync that ends the others. A lone step shows overlap only by its backlog."""
        count = self._steps.height
        if count == 1:
            return bool(self._events.begin <= self._calls.start[0]) or not self._events.is_loop
        last_launch, last_sync = np.full((2, count), NONE)
        launches, syncs = (
            np.flatnonzero(at(self._records.role, self._first) == Role.COMPUTE),
            np.flatnonzero(self._has[:, _RETURN]),
        )
        last_launch[self._step[launches]], last_sync[self._step[syncs]] = launches, syncs
        is_drained = (last_sync > last_launch) & (times_of(self._steps)[1] <= self._calls.start[self._markers[1:]])
        return bool(is_drained[:-1].mean() > 0.5 and not is_drained[-1])


def _fractions(values: Floats) -> Floats:
    """Numbers between 0 and 1, in the order of the values."""
    return (np.argsort(np.argsort(values, kind="stable")) + 1) / (len(values) + 1)

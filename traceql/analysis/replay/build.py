"""Build the graph of consecutive steps, such that replaying it unchanged gives the recorded times."""

from bisect import bisect_right, insort
from math import inf
from operator import attrgetter

import polars as pl

from traceql.analysis.replay.events import Call, Events, Record, events_of
from traceql.analysis.replay.graph import (
    EARLIER,
    HOST,
    ISSUE,
    MARKER,
    RECORD,
    RETURN,
    STEP_END,
    Edge,
    Graph,
    Node,
    Role,
)
from traceql.analysis.replay.waits import SKEW_NS, Done, Waits, keep_sorted
from traceql.analysis.steps.traced import TracedProcess

_SYNCS = ("device_sync", "event_sync", "stream_sync")
_MARKERS, _ENTERED = -1, -2  # as threads: the markers, and the start of the latest call
_USUAL_DEPTH = 1024  # of the launch queue, where the trace never fills it
_LEAST_DEPTH = 8
_UNSEEN_WAIT_NS = 50_000.0
_START, _END = attrgetter("start"), attrgetter("end")
_NEVER = Done(-inf, 0)


def build_graph(process: TracedProcess, steps: pl.DataFrame) -> Graph:
    """`steps` have the times that `TracedProcess.steps` has."""
    return _Builder(events_of(process, steps), steps, process.threads, ends_with_copies=not process.has_steps).graph


class _Builder:
    def __init__(
        self, events: Events, steps: pl.DataFrame, threads: list[int] | None, *, ends_with_copies: bool
    ) -> None:
        self.graph = Graph()
        self._nodes = self.graph.nodes
        self._usual, self._waits, self._threads = events.usual, Waits(events), threads
        self._step_ends = steps["end_ns"].cast(pl.Float64).to_list()
        self._ends_with_copies = ends_with_copies
        self._slow_ns = 3 * events.usual.launch + SKEW_NS  # for a launch call
        self._late_ns = max(events.usual.latency, 2 * SKEW_NS)  # for a record
        self._step = -1
        self._work: list[dict[object, int]] = [{} for _ in self._step_ends]  # each step's last record on each stream
        self._latest: dict[int | None, Done] = {}  # each thread's last call
        self._foreground: dict[int | None, Done] = {}

        starts = [*steps["host_start_ns"], steps["host_start_ns"][-1] + steps["host_ns"][-1]]
        self._begin = self._fixed(steps["start_ns"][0])
        self._foreground[_MARKERS] = self._fixed(starts[0])
        self._queue: list[Done] = []  # the last record of each launch, by its end
        for stream, ends in events.earlier.items():
            for end in ends[-2 * _USUAL_DEPTH :]:
                self._waits.note_record(stream, done := self._fixed(end))
                keep_sorted(self._queue, done)
        self._depth = self._queue_depth(events.calls)
        markers = [Call(time, time, _MARKERS, "", "marker") for time in starts]
        for call in sorted([*markers, *events.calls], key=_START):
            self._add(call)
        self.graph.ends.append(self._begin.node)
        for step, end in enumerate(self._step_ends):
            sources = (self.graph.ends[-1], self.graph.markers[step + 1], *self._work[step].values())
            self.graph.ends.append(self.graph.add(Node(STEP_END, step, end, end, list(map(Edge, sources)))))

    def _fixed(self, time: float) -> Done:
        return Done(float(time), self.graph.add(Node(EARLIER, -1, time, time, [], cost=time, kind="wait")))

    def _queue_depth(self, calls: list[Call]) -> int:
        """How many launches the queue holds: the most that were ever outstanding, if slow launches came just then."""
        ends, seen, blocked = [done.end for done in self._queue], [], []
        for call in calls:
            if call.kind == "backlog":
                ends = sorted([*ends, *map(_END, call.records)])
            elif records := call.records:
                over = bisect_right(ends, call.start)
                seen.append(len(ends) - over)
                is_slow = call.end - call.start > self._slow_ns and records[0].extends_step
                if is_slow and bisect_right(ends, call.end + SKEW_NS) > over:
                    blocked.append(seen[-1])
                insort(ends, records[0].end if len(records) == 1 else max(map(_END, records)))
        most = max(seen, default=0)
        blocked = sorted(outstanding for outstanding in blocked if outstanding >= 0.8 * most)
        return blocked[len(blocked) // 2] if most >= _LEAST_DEPTH and len(blocked) > 1 else max(_USUAL_DEPTH, most + 1)

    def _node(
        self, role: Role, start: float, end: float, edges: list[Edge], kind: str = "host", name: str | None = None
    ) -> Done:
        """It costs what is left between its last edge and `end`."""
        self._nodes.append(Node(role, self._step, start, end, edges, end - start, kind, name))
        return Done(end, len(self._nodes) - 1)

    def _add(self, call: Call) -> None:
        if call.kind == "backlog":
            for record in call.records:
                keep_sorted(self._queue, self._record(call, record, self._begin))
            return
        # Threads that hand over to each other, as the main one and autograd's do, make one chain.
        own = self._latest.get(call.tid)
        previous = own if own and own.end <= call.start else _NEVER
        for done in self._foreground.values():
            if done is not previous and previous.end <= done.end <= call.start and done > previous:
                previous = done
        if call.start - previous.end > _UNSEEN_WAIT_NS and (drained := self._waits.drained_at(call.start)):
            # The host goes on just as the GPU runs dry, so it waited in a call that was not recorded.
            previous = self._node(
                RETURN, drained.end, call.start, [Edge(previous.node), Edge(drained.node)], kind="wait"
            )
        edges = [Edge(previous.node)]
        if own and own is not previous:
            edges.append(Edge(own.node, min(call.start - own.end, 0)))
        done = self._node(HOST, previous.end, call.start, edges)
        if in_foreground := self._threads is None or call.tid in (_MARKERS, *self._threads):
            self._foreground[_ENTERED] = done  # for what comes while this call is still under way
        if call.kind == "marker":
            self._step = min(self._step + 1, len(self._work) - 1)
            done = self._node(MARKER, call.start, call.end, [Edge(done.node)])
            self.graph.markers.append(done.node)
        elif call.records:
            done = self._launch(call, done)
        elif call.kind in _SYNCS:
            done = self._return(call, done, self._waits.before_return(call, self._usual.most_latency))
        else:
            self._waits.note_call(call)
            done = self._node(ISSUE, call.start, call.end, [Edge(done.node)], kind="launch", name=call.name)
        self._latest[call.tid] = done
        if in_foreground:
            self._foreground[call.tid] = done

    def _launch(self, call: Call, host: Done) -> Done:
        first, edges, start, end = call.records[0], [Edge(host.node)], call.start, call.end
        blocks = (
            first.kind == "copy"
            and (call.kind == "copy" or first.is_pageable or call.end - first.start > self._usual.most_latency)
            and call.end + SKEW_NS >= (first.start if first.is_upload else first.end)
        )
        if blocks:
            previous = self._waits.last.get(first.stream)
            stages = first.is_upload and (
                previous is None or previous.end <= call.start
            )  # it copies to a pinned buffer first
            end = max(start, min(first.start, call.end, call.end if stages else start + self._usual.launch))
        elif len(self._queue) >= self._depth:
            # With the queue full, a launch waits until an earlier one is over.
            freed = self._queue[-self._depth]
            if (
                call.end - call.start > self._slow_ns
                and len(self._queue) - bisect_right(self._queue, Done(call.start, 0)) >= 0.8 * self._depth
            ):
                freed = self._queue[max(bisect_right(self._queue, Done(call.end + SKEW_NS, 0)) - 1, 0)]
            if freed.end <= call.end + SKEW_NS:
                start = max(start, end - self._usual.launch) if freed.end > call.start else start
                edges.append(Edge(freed.node, start - freed.end if freed.end > call.start else 0.0))
        issue = self._node(ISSUE, start, end, edges, "launch", call.name)
        last = latest = self._record(call, first, issue)
        for record in call.records[1:]:
            latest = max(latest, last := self._record(call, record, issue))
        keep_sorted(self._queue, latest)
        return self._return(call, issue, [last]) if blocks else issue

    def _return(self, call: Call, host: Done, awaited: list[Done]) -> Done:
        if host.end < self._begin.end <= call.end + SKEW_NS:  # it sat out the backlog
            awaited = [*awaited, self._begin]
        edges = [Edge(host.node), *(Edge(done.node, min(call.end - done.end, 0)) for done in awaited)]
        ready = min(max([host.end, *(done.end for done in awaited)]), call.end)
        return self._node(
            RETURN, ready, call.end, edges, kind="host" if "Free" in call.name else "wait", name=call.name
        )

    def _record(self, call: Call, record: Record, issue: Done) -> Done:
        """Runs for every kernel, so it does without `min` and `max` where it can: they would double its time."""
        waits, start, end, stream = self._waits, record.start, record.end, record.stream
        _, latency, between, most_latency = self._usual
        previous = waits.last.get(stream)
        after = waits.before_record(call, record)
        if previous:
            after.insert(0, previous)
        if (previous is None or previous.end < self._begin.end) and start >= self._begin.end:
            after.append(self._begin)

        ready, binding, lag = issue.end + latency, 0, start - issue.end
        edges = [Edge(issue.node, latency if latency <= lag else lag, "launch")]
        is_late = start - self._late_ns > ready and not (after and start - self._late_ns <= max(after).end + between)
        if is_late and (other := waits.just_before(start)) and other not in after and other.end > issue.end:
            after.append(other)
        for source in after:
            if source.end + between >= ready:
                ready, binding = source.end + between, len(edges)
            lag = start - source.end
            edges.append(Edge(source.node, between if between <= lag else lag))
        excess = start - ready if start >= ready else 0.0
        if 0.0 < excess <= most_latency:  # ordinary jitter belongs to the edge that was the last
            last = edges[binding]
            edges[binding], excess = Edge(last.source, last.delay + excess, last.kind), 0.0
        nodes, step = self._nodes, self._step
        done = Done(end, len(nodes))
        nodes.append(Node(RECORD, step, start, end, edges, end - start, record.kind, None, excess, record.row, stream))
        waits.note_record(stream, done)
        if (record.extends_step or self._ends_with_copies) and end <= self._step_ends[step]:
            so_far = self._work[step].get(stream)
            if so_far is None or nodes[so_far].end <= end:
                self._work[step][stream] = done.node
        return done

"""What a record or a blocking call waits for: by the recorded synchronisation, or else by the times."""

from bisect import bisect_right, insort
from collections import defaultdict, deque

from msgspec import Struct

from traceql.analysis.replay.events import Call, Events, Record, Stream

SKEW_NS = 2_000.0  # between the host's clock and the GPU's
_WAKES_WITHIN_NS = 15_000  # a stream goes on this soon after the event that it waited for
_RECENT_EVENTS = 16
_SAME_MOMENT_NS = 100


class Done(Struct, frozen=True, order=True, gc=False):
    end: float
    node: int


def keep_sorted(finished: list[Done], done: Done) -> None:
    """Records mostly end in the order of their launches."""
    if finished and done.end <= finished[-1].end:
        insort(finished, done)
    else:
        finished.append(done)


class Waits:
    """Follows the calls in order, and knows what each stream holds so far."""

    def __init__(self, events: Events) -> None:
        self._syncs = events.syncs
        self._are_recorded = any(sync.kind == "stream_wait" and sync.event_correlation for sync in self._syncs.values())
        self._event_streams = {sync.event_correlation: sync.event_stream for sync in self._syncs.values()}
        self.last: dict[Stream, Done] = {}
        self._finished: list[Done] = []  # every record, by its end
        self._pending: defaultdict[int | None, list[Done]] = defaultdict(list)  # what a stream's next record awaits
        self._events: dict[int | None, list[Done]] = {}
        self._recent: defaultdict[int | None, deque[dict[Stream, Done]]] = defaultdict(
            lambda: deque(maxlen=_RECENT_EVENTS)
        )
        self._unplaced: defaultdict[int | None, list[dict[Stream, Done]]] = defaultdict(list)

    def note_record(self, stream: Stream, done: Done) -> None:
        self.last[stream] = done
        keep_sorted(self._finished, done)

    def note_call(self, call: Call) -> None:
        if call.kind == "record":
            self._recent[call.tid].append(dict(self.last))
            if call.correlation in self._event_streams:
                stream = self._event_streams[call.correlation]
                self._events[call.correlation] = self._on(stream, None) + self._pending[stream]
        elif call.kind == "wait":
            sync = self._syncs.get(call.correlation or 0)
            if sync and sync.event_correlation:
                self._pending[sync.stream] += self._events.get(sync.event_correlation, [])
            elif not self._are_recorded and self._recent[call.tid]:
                self._unplaced[call.tid].append(self._recent[call.tid][-1])

    def _on(self, stream: int | None, device: int | None) -> list[Done]:
        return [done for (gpu, number), done in self.last.items() if number == stream and device in (None, gpu)]

    def before_record(self, call: Call, record: Record) -> list[Done]:
        """An event wait with no record of its streams is taken to hold up the thread's next launch."""
        awaited = self._pending.pop(record.stream[1], [])
        if not awaited and call.tid not in self._unplaced:
            return awaited
        for streams in self._unplaced.pop(call.tid, ()):
            others = (done for stream, done in streams.items() if stream != record.stream and done not in awaited)
            over = [done for done in others if done.end <= record.start + SKEW_NS]
            awaited += [max(over, key=lambda done: done.node)] if over else []
        return [done for done in awaited if done.end <= record.start + SKEW_NS]

    def just_before(self, time: float, within: float = _WAKES_WITHIN_NS) -> Done | None:
        """The record that ended last by then, if that was a moment ago."""
        at = bisect_right(self._finished, Done(time + SKEW_NS / 2, 2**62))
        return self._finished[at - 1] if at and time - self._finished[at - 1].end <= within else None

    def drained_at(self, time: float) -> Done | None:
        """The last of all records so far, if it ended at that very moment."""
        return self._finished[-1] if self._finished and 0 <= time - self._finished[-1].end <= _SAME_MOMENT_NS else None

    def before_return(self, call: Call, most_lag: float) -> list[Done]:
        """Also where the work was over already, since after a change it may not be."""
        sync, blocked_by = self._syncs.get(call.correlation or 0), self.just_before(call.end, call.end - call.start)
        if sync and sync.kind == "stream":
            awaited = self._on(sync.stream, sync.device) + self._pending[sync.stream]
        elif sync and sync.event_correlation in self._events:
            awaited = self._events[sync.event_correlation]
        elif call.kind == "device_sync":
            awaited = list(self.last.values())
        elif blocked_by and (call.end - blocked_by.end <= most_lag or call.end - call.start > 2 * most_lag):
            awaited = [blocked_by]
        else:
            states = [self.last] if call.kind == "stream_sync" else reversed(self._recent[call.tid])
            latest = (max(state.values(), key=lambda done: done.node) for state in states if state)
            awaited = next(([done] for done in latest if done.end <= call.end + SKEW_NS), [])
        return [done for done in awaited if done.end <= call.end + most_lag]

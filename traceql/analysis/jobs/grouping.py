"""Which traces ran together, and how their collectives line up. Reads digests only."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from traceql.model.digest import CollectiveRun, Digest, ProcessDetail
from traceql.model.summary import ProcessSummary
from traceql.model.thresholds import Limits

_CLOCK_SLACK_NS = 2 * 10**9  # hosts' clocks differ, and a capture can be shorter than that difference


@dataclass(eq=False)
class Member:
    """A process that took part."""

    path: str
    summary: ProcessSummary
    detail: ProcessDetail

    @property
    def label(self) -> str:
        return f"process {self.summary.pid}" if self.summary.rank is None else f"rank {self.summary.rank}"


@dataclass
class Waits:
    """For each member, its matched collectives and how often it came last; and what its lateness cost the others."""

    matched: Counter[Member] = field(default_factory=Counter)
    last: Counter[Member] = field(default_factory=Counter)
    cost_ns: Counter[Member] = field(default_factory=Counter)  # to one waiting peer, on average


@dataclass
class Job:
    digests: list[Digest]
    limits: Limits

    @cached_property
    def members(self) -> list[Member]:
        return [
            Member(digest.summary.path, process, detail)
            for digest in self.digests
            for process, detail in zip(digest.summary.processes, digest.details, strict=False)
            if process.counts["kernels"] or detail.collective_span_ns
        ]

    @cached_property
    def waits(self) -> Waits:
        """Match by group, kind, size and order within a step. The last to arrive has the shortest kernel."""
        runs: defaultdict[tuple[object, ...], list[tuple[Member, bytes]]] = defaultdict(list)
        for member in self.members:
            for run in msgspec.msgpack.decode(member.detail.collectives, type=list[CollectiveRun]):
                if run.kind != "send_recv":
                    size = None if run.kind == "all_to_all" else run.bytes  # each rank sends its own amount
                    runs[run.group, run.step, run.kind, size].append((member, msgspec.msgpack.encode(run.durations_ns)))
        waits = Waits()
        for (group, step, *_), packed in runs.items():
            durations: defaultdict[Member, list[int]] = defaultdict(list)
            for member, times in packed:
                durations[member] += msgspec.msgpack.decode(times)
            counts = {len(times) for times in durations.values()}
            # Without steps a capture may stop a collective or two earlier on one rank; more means other work.
            if len(durations) > 1 and max(counts) - min(counts) <= (0 if step else 2):
                _tally(waits, durations, group_is_known=group is not None)
        return waits


def _tally(waits: Waits, durations: dict[Member, list[int]], *, group_is_known: bool) -> None:
    members = list(durations)
    for times in zip(*durations.values(), strict=False):
        shortest, runner_up = sorted(times)[:2]
        waits.matched.update(members)
        if shortest < runner_up:
            late = members[times.index(shortest)]
            waits.last[late] += 1
            # With no group recorded these may be different groups, so count only what every other rank waited.
            mean_wait = (sum(times) - shortest * len(times)) // (len(times) - 1)
            waits.cost_ns[late] += mean_wait if group_is_known else runner_up - shortest


def group_jobs(digests: list[Digest], limits: Limits) -> list[Job]:
    """Traces form a job when their ranks differ, their world sizes and roles agree, and their times overlap."""
    ranked = [digest for digest in digests if digest.summary.rank is not None and digest.summary.has_timeline]
    forming: list[_Forming] = []
    for digest in sorted(ranked, key=lambda digest: digest.period_ns or (0, 0)):
        job = next((job for job in reversed(forming) if job.admits(digest, 0)), None)
        job = job or next((job for job in forming if job.admits(digest, _CLOCK_SLACK_NS)), None)
        if job is None:
            forming.append(job := _Forming(digest))
        job.ranks[digest.summary.rank] = digest
    jobs = [Job(list(job.ranks.values()), limits) for job in forming]
    return jobs + [Job([digest], limits) for digest in digests if digest.summary.rank is None]


@dataclass
class _Forming:
    first: Digest
    ranks: dict[int | None, Digest] = field(default_factory=dict)

    def admits(self, digest: Digest, slack_ns: int) -> bool:
        ours, theirs = self.first.summary, digest.summary
        if theirs.rank in self.ranks or (ours.world_size, ours.role) != (theirs.world_size, theirs.role):
            return False
        if not self.first.period_ns or not digest.period_ns:
            return True
        return digest.period_ns[0] <= self.first.period_ns[1] + slack_ns

"""One rank keeps arriving last at collectives, and the others wait for it.

A finding about a job. Collectives are matched across ranks by group, kind, size and order within a step; clocks are not
compared. The rank that arrives last has the shortest kernel, since it waits for no one. On the CPU, `gloo`'s count.

A warning when one rank is last in 80% of ten or more matched collectives and that costs the others a tenth of their
time; or in every one of four or more, at twice that cost. Sends and receives are left out, so pipeline stages do not trigger it. The message says which part of the step is
longer on that rank: look there for uneven input, a slow disk, a throttled GPU, or work that only this rank does.

Evidence: `rank`, `pid`, `path`, `collectives`, `last`, `share`, `cost_ns`, `instead`, `estimated_speedup`.
"""

from collections.abc import Iterator
from statistics import median

from traceql.analysis.jobs.grouping import Job, Member
from traceql.detectors._rule import Claim, Rule, Stage, speedup
from traceql.model.thresholds import Threshold
from traceql.model.wording import duration, percent

COLLECTIVES = Threshold("straggler-collectives", 10, "Matched collectives needed", "count")
SHARE = Threshold("straggler-share", 0.8, "Share of them in which one rank is last")
COST_SHARE = Threshold("straggler-cost-share", 0.1, "Share of the others' time that it costs")
_INSTEAD = {
    "compute": ("computing", "Check that GPU for throttling (nvidia-smi -q -d PERFORMANCE) and balance the batches."),
    "data": ("waiting for data", "Check that rank's data shard, storage and loader workers."),
    "offload": ("offloading", "Check that rank's PCIe link, NUMA binding and offload settings."),
    "weight_sync": ("syncing weights", "Spread the weight sync over the ranks, or overlap it."),
    "other": ("on the host", "Look for work that only this rank does (logging, saving), and for a busy CPU."),
}


def _check(job: Job) -> Iterator[Claim]:
    if len(job.members) < 2:
        return
    waits, limits = job.waits, job.limits
    for member, last in waits.last.items():
        matched, cost_ns = waits.matched[member], waits.cost_ns[member]
        are_many, is_plain = matched >= COLLECTIVES(limits), last == matched >= 0.4 * COLLECTIVES(limits)
        if not (are_many or is_plain) or last < SHARE(limits) * matched:
            continue
        others = [other for other in waits.matched if other is not member]
        span_ns = int(median(other.detail.collective_span_ns for other in others))
        if not span_ns or cost_ns < COST_SHARE(limits) * span_ns * (1 if are_many else 2):
            continue
        extra = {part: _per_step(member, part) - median(_per_step(o, part) for o in others) for part in _INSTEAD}
        part = max(extra, key=extra.__getitem__)
        doing, fix = _INSTEAD[part]
        per = " a step" if member.summary.steps.count else ""
        instead = f" It spends {duration(extra[part])}{per} more {doing}." if extra[part] > 0 else ""
        yield Claim(
            pid=member.summary.pid,
            message=f"{member.label.capitalize()} arrives last in {last:,} of {matched:,} collectives, and the others "
            f"wait {percent(min(cost_ns / span_ns, 1))} of their time for it.{instead}",
            estimate=speedup(span_ns, cost_ns),
            assumption="at best, if the others never waited for it",
            evidence={
                "rank": member.summary.rank,
                "pid": member.summary.pid,
                "path": member.path,
                "collectives": matched,
                "last": last,
                "share": cost_ns / span_ns,
                "cost_ns": cost_ns,
                "instead": part if instead else None,
                "estimated_speedup": speedup(span_ns, cost_ns),
            },
            fix=fix,
            at_stake_ns=cost_ns,
        )


def _per_step(member: Member, part: str) -> float:
    steps = member.summary.steps
    return steps.breakdown_ns[part] / max(steps.working, 1)


RULE = Rule(stage=Stage.TIMING, severity="warning", thresholds=(COLLECTIVES, SHARE, COST_SHARE), job=_check)

"""Collectives run while no compute does.

A warning when `communication` is 20% of the steady step, and below that a note if it gains 5%.

    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)  # fault: all of it comes after backward
    model = DistributedDataParallel(model)  # cure: gradients are reduced while backward runs

A collective's kernel also runs while it waits for its peers. In a lone trace the two cannot be told apart, so this can
be a slow network, too little overlap, or a late rank. In a job whose calls are matched it is a finding about the job, and
counts the transfer alone: what the step would lose if transfers took no time.
Time in a call whose other ranks were not traced may be waiting for them, so it gets no gain. A lone rank's gain is an
upper bound.

The `collectives` table has the bus bandwidth. On the CPU, the time is that in which a `gloo` collective runs and no
operator does.

Evidence: `share`, `communication_ns`, `estimated_speedup`.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from traceql.analysis.jobs.job import Job
from traceql.analysis.jobs.links import traffic_of
from traceql.analysis.replay.changes import Change
from traceql.diagnosis.patterns.job_words import job_fix
from traceql.diagnosis.patterns.parts import part_rule
from traceql.diagnosis.rule import Claim, Precedence, Scope, speedup
from traceql.model.digest import Asked
from traceql.model.ranking import Effort
from traceql.model.thresholds import Threshold
from traceql.model.wording import duration, percent

SHARE = Threshold("communication-share", 0.2, "Share of the steady step spent in exposed communication")
_WORTH_OVERLAPPING = 0.02  # of the step, for collectives and for copies
_TRAINING = "Overlap collectives with compute, or communicate less often (larger buckets, gradient accumulation)."
_SERVING = "Spread the model over fewer GPUs if it fits, or keep each tensor-parallel group within one node."


def _fix(scope: Scope) -> str:
    return _SERVING if scope.analysis.lexicon.serves else scope.fix(None, _TRAINING)


_PART = part_rule(
    "communication", SHARE, "Communication not hidden by compute", _fix, Effort.REDESIGN, "if it took no time"
)


def _check(scope: Scope) -> Iterator[Claim]:
    assert _PART.process is not None
    least_ns = _WORTH_OVERLAPPING * scope.total_ns
    for claim in _PART.process(scope):
        if scope.traced and scope.job_size == 1:
            claim.fix += " Inspect all ranks together to rule out a straggler."
            claim.assumption = "if it took no time, which is an upper bound: it may be waiting for another rank"
        claim.needs_all_ranks = True
        yield claim
        # In a job, transfers that take no time gain at least as much, unless copies are exposed too.
        may_gain = scope.job_size == 1 or scope.windows["offload_ns"].sum() >= least_ns
        may_gain &= claim.at_stake_ns >= least_ns  # or else the gain would be the copies' alone
        if scope.traced and scope.traced.activity.has_launched_work and may_gain and not scope.analysis.lexicon.serves:
            assumption = "if collectives and copies all ran beside compute"
            assumption += ", which is an upper bound: they may be waiting for another rank" * (scope.job_size == 1)
            yield replace(claim, remedy=Change(Asked(overlap=True)), assumption=assumption, is_alternative=True)


def _check_job(job: Job) -> Iterator[Claim]:
    if job.replay is None:
        return
    positions = range(len(job.members))
    remedy = everything = Change(transfers=dict.fromkeys(positions, 0.0))
    if not job.has_all_ranks:
        remedy = Change(transfers={at: np.where(traffic_of(job, at).is_whole, 0.0, 1.0) for at in positions})
    before_ns, after_ns, *_ = job.replay.predict(remedy)
    share, steps = 1 - after_ns / before_ns, job.steps(0)
    serves = any(member.digest.summary.serving for member in job.members)
    unsure = after_ns / before_ns - job.replay.predict(everything).after_ns / before_ns
    if unsure >= SHARE(job.limits) > share:
        yield _with_ranks_missing(unsure, before_ns, steps)
    bound = "" if job.has_all_ranks else " The gain is an upper bound, as ranks that were not traced may then be late."
    yield Claim(
        message=f"Transfers that compute does not hide take {percent(share)} of the step ({duration(before_ns - after_ns)}).{bound}",
        evidence={"share": share, "communication_ns": round((before_ns - after_ns) * steps)}
        | {"estimated_speedup": speedup(before_ns, before_ns - after_ns)},
        fix=_SERVING if serves else job_fix(job, "exposed-communication", None, _TRAINING),
        at_stake_ns=round((before_ns - after_ns) * steps),
        remedy=remedy,
        assumption="if they took no time",
        effort=Effort.REDESIGN,
        over_threshold=share >= SHARE(job.limits),
    )


def _with_ranks_missing(share: float, step_ns: float, steps: int) -> Claim:
    return Claim(
        message=f"Collectives that compute does not hide take {percent(share)} of the step ({duration(share * step_ns)}). "
        "Some of their ranks were not traced, so this may be transfer, or waiting for one of those.",
        evidence={"share": share, "communication_ns": round(share * step_ns * steps)},
        fix="Record all ranks, and inspect them together.",
        at_stake_ns=round(share * step_ns * steps),
        effort=Effort.SETTING,
    )


RULE = replace(_PART, process=_check, job=_check_job, takes_precedence_over=Precedence.NOTHING)

"""The other ranks wait for one, or for a different one in each step.

A finding about a job. Blame goes by the time waited in matched collectives, and follows a wait to its source: a rank that
is late because it waited in another group is a victim. A rank is named only if it also has more work of its own than its
like, so none is blamed for a rank that was not traced. Where several causes fit, the one whose cure saves most is named.

| Cause | The rank | The remedy that is tried |
|---|---|---|
| `slow-gpu` | Takes longer over the same kernels and shapes | It runs as the others do |
| `more-work` | Has larger shapes or more kernels, as with hot experts or long sequences | The same total, spread evenly |
| `host` | Is late on the host; the message names the work | It runs as the others do |
| `rotating` | Is a different one in each step, as with collections, loaders or saves; `rank` is null | No rank has that extra work; on the GPU, it is spread evenly |

    if rank == 0:
        evaluate(model)  # fault: the others wait for this in their next collective
    evaluate(model, shard=rank)  # cure: each rank does its share

A warning when the waiting is a tenth of the others' time over ten or more collectives, or twice that over four or more.
Otherwise it is a note if the remedy gains 5%. If every host is busy for most of the step and each is a little late in
turn, the job is `host-bound` instead.

Evidence: `rank`, `ranks` (all that are late in the same way), `pid`, `path`, `collectives`, `last`, `share`, `cost_ns`,
`instead` (a part of the step), `work`, `extra_ns`, `estimated_speedup`.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import numpy as np

from traceql.analysis.jobs.blame import Blame, blame_of
from traceql.analysis.jobs.job import Job
from traceql.analysis.jobs.members import Member
from traceql.analysis.jobs.part import HOST_NAMES
from traceql.analysis.jobs.rebalancing import Work, like_ranks, scaled_work, untraced_keep_up
from traceql.analysis.replay.changes import Change
from traceql.diagnosis.patterns.job_words import assuming, job_fix, worst_wait
from traceql.diagnosis.rule import Claim, Rule, Stage, speedup
from traceql.model.digest import Spending
from traceql.model.ranking import Effort
from traceql.model.thresholds import Threshold
from traceql.model.wording import duration, listing, percent, shorten
from traceql.vocabulary import GENERIC, host

COLLECTIVES = Threshold("straggler-collectives", 10, "Matched collectives needed for a warning", "count")
SHARE = Threshold("straggler-share", 0.8, "Share of the waiting, or of the steps, for which one rank must be to blame")
COST_SHARE = Threshold("straggler-cost-share", 0.1, "Share of the others' time that it costs")
_LEAST_SHARE = 0.02  # of the step; less waiting is jitter
_AS_LATE = 0.5  # of the latest rank's extra work, from which another is late with it
_EXPLAINED = 0.3  # of the waiting that a rank causes must be extra work of its own; hidden work and noise blur the rest
_OF_ROTATION = 0.6  # of what evening out all ranks saves; a rank whose own cure saves that much is named
_THROUGHOUT = 0.6  # of a rank's GPU time is slower if its GPU is; more work shows in a few places
_BUSY_HOST = 0.5  # of the step
_INNER_CALL = re.compile(r"^\w+(\(\))? in ")  # as in "cudaLaunchKernel in aten::add"
_PARTS = ("compute", "data", "offload", "weight_sync", "other")
_FIXES = {
    "slow-gpu": "Check that GPU for throttling and errors (nvidia-smi -q -d PERFORMANCE,ECC), and replace it if it stays slow.",
    "more-work": "Spread the work evenly: pack or sort sequences by length, or balance the experts' load.",
    "host": "Take that work off this rank's loop, or spread it over all ranks; also check the rank's CPU and storage.",
    "rotating": "Have all ranks do that work in the same step, or move it off the loop.",
}
_EVENLY = "with the same work spread evenly"
_AS_OTHERS = "if it ran as the others do"
_COLLECTOR = "Call gc.disable(), and gc.collect() on every rank at the same step."
_FEWER_CALLS = 0.4  # of the calls that a warning needs; so few are enough where the cost is twice as large
_LOADER = "Give the loaders more workers and a larger prefetch_factor, and check that rank's data shard and storage."


def _check(job: Job) -> Iterator[Claim]:
    if not (sets := like_ranks(job)):
        return
    blame = blame_of(job, [gpu.members for gpu, _ in sets])
    per_step = blame.cost_ns / np.array([job.steps(position) for position in range(len(job.members))])
    if per_step.sum() < _LEAST_SHARE * job.step_ns:
        return
    named = [
        claim for works in sets for work in works if (claim := _one_rank(job, blame, work, on_host=work is works[1]))
    ]
    if not job.has_all_ranks and job.replay and job.replay.steps == 1:  # a small lead in one step may be anyone's turn
        named = [claim for claim in named if claim.over_threshold]
    in_turn = [
        claim
        for side in range(2)
        if (claim := _rotating(job, blame, [pair[side] for pair in sets], on_host=bool(side)))
    ]
    if not in_turn and len(named) < 2:
        yield from named
        return
    # A host that runs ahead can have extra work that costs nothing, and a stage may see only one turn of a rotation.
    savings = [(_saved_ns(job, claim), claim) for claim in named]
    for claim in in_turn:
        if (saved_ns := _saved_ns(job, claim)) >= _LEAST_SHARE * job.step_ns:
            savings.append((_OF_ROTATION * saved_ns, claim))
    if savings:
        yield max(savings, key=lambda saving: saving[0])[1]


def _saved_ns(job: Job, claim: Claim) -> float:
    assert job.replay is not None and claim.remedy is not None
    before_ns, after_ns, *_ = job.replay.predict(claim.remedy)
    return before_ns - after_ns


def _one_rank(job: Job, blame: Blame, work: Work, *, on_host: bool) -> Claim | None:
    excess, costs = work.excess, blame.cost_ns[work.members]
    extra, top = excess.mean(axis=1), int(costs.argmax())
    is_steady = (excess > _AS_LATE * extra[:, None]).mean(axis=1) >= SHARE(job.limits)
    late = [
        row for row in np.flatnonzero(is_steady & (extra >= _AS_LATE * extra.max())).tolist() if excess.shape[1] > 1
    ]
    # Where groups are not described, another group's rank can seem the last. Extra work in every step is surer.
    may_mislead = not on_host or any(channel.group is None for channel in job.matching.channels[work.members[top]])
    seems_last_only = top not in late and extra[top] < _EXPLAINED * extra.max()
    is_shared = costs[late].sum() < _AS_LATE * costs.sum()
    if may_mislead and 0 < 2 * len(late) < len(extra) and (seems_last_only or (top in late and is_shared)):
        top = int(extra.argmax())
        costs = np.where(np.arange(len(costs)) == top, min(costs.sum(), extra[top] * job.steps(work.members[top])), 0)
    if not (top in late and costs[late].sum() >= _AS_LATE * costs.sum()):
        late = [top] if costs[top] >= SHARE(job.limits) * costs.sum() else []
    members, position = [work.members[row] for row in late], work.members[top]
    cost_ns = float(costs[late].sum())
    if not late or extra[top] < max(_EXPLAINED * costs[top] / job.steps(position), _LEAST_SHARE * job.step_ns):
        return None
    member, peers = job.members[position], [job.members[peer] for peer in work.members if peer not in members]
    names = _extra_host_work(member, peers, extra[top]) if on_host else []
    if on_host and not (job.on_host and _computes_more(member, peers, extra[top])):
        cause, remedy = "host", scaled_work(work.as_others(members), on_host=True)
        why = f"its host works {duration(extra[top])} longer" + (f", in {listing(names)}" if names else "")
    elif not on_host and _is_slower(work, top, member, peers):
        cause, remedy = "slow-gpu", scaled_work(work.as_others(members), on_host=False)
        why = f"the same kernels take {percent(work.times[top].sum() / work.usual.sum() - 1)} longer on its GPU"
        why += (
            "" if _spending(member).has_shapes else " (shapes were not recorded, so larger inputs would look the same)"
        )
    else:
        cause, remedy = "more-work", scaled_work(work.spread_evenly(), on_host=on_host)
        names = [] if on_host else _extra_kernels(member, peers, extra[top])
        why = f"it has {duration(extra[top])} more to compute" + (f", in {listing(names)}" if names else "")
    also = [job.members[peer].label for peer in members if peer != position]
    remedy = replace(remedy, transfers=untraced_keep_up(job, lambda peer: extra[top] * (peer not in members)))
    claim = _claim(job, blame, cause, cost_ns, position, names, remedy)
    claim.message = (
        f"The others' collectives wait for {member.label}"
        f"{f' (and {listing(also)})' if also else ''}: {'in each step ' if member.summary.steps.count else ''}{why}."
    )
    spent = {part: _per_step(member, part) - median(_per_step(other, part) for other in peers) for part in _PARTS}
    claim.evidence |= {
        "rank": member.rank,
        "ranks": [job.members[peer].rank for peer in members],
        "pid": member.summary.pid,
    }
    claim.evidence |= {
        "path": member.digest.summary.path,
        "last": int(blame.last[position]),
        "extra_ns": round(extra[top]),
    }
    claim.evidence["instead"] = instead = max(spent, key=spent.__getitem__)
    return replace(
        claim, pid=member.summary.pid, fix=job_fix(job, "straggler", cause, _LOADER) if instead == "data" else claim.fix
    )


def _rotating(job: Job, blame: Blame, works: list[Work], *, on_host: bool) -> Claim | None:
    extra = float(np.max([work.excess.max(axis=0) for work in works], axis=0).mean())
    usual = max(float(work.usual.sum()) / len(work.step_starts) for work in works)
    is_host_bound = on_host and not job.on_host and usual >= _BUSY_HOST * job.step_ns and extra < usual
    cost_ns = max(float(blame.cost_ns[work.members].sum()) for work in works)  # all stages sit through the same delays
    # Many small stretches, each uneven, add up to no extra work in the step.
    uneven = float(np.max([work.in_steps(work.times.max(axis=0) - work.usual) for work in works], axis=0).mean())
    if is_host_bound or uneven < max(_EXPLAINED * cost_ns / job.steps(0), _LEAST_SHARE * job.step_ns):
        return None
    factors = {
        position: of_rank
        for work in works
        for position, of_rank in (work.as_others(work.members) if on_host else work.spread_evenly()).items()
    }
    names = _uneven_host_work(job, extra) if on_host else []
    remedy = scaled_work(factors, on_host=on_host)
    claim = _claim(job, blame, "rotating", cost_ns, int(blame.cost_ns.argmax()), names, remedy)
    why = (
        f"its host works {duration(extra)} longer{f', in {listing(names)}' if names else ''}"
        if on_host
        else f"it has {duration(uneven)} more to compute"
    )
    claim.message = f"A different rank is late each time, and the others' collectives wait for it: {why}."
    claim.evidence["extra_ns"] = round(extra)
    return (
        claim
        if on_host
        else replace(claim, fix=job_fix(job, "straggler", "more-work", _FIXES["more-work"]), assumption=_EVENLY)
    )


def _claim(
    job: Job, blame: Blame, cause: str, cost_ns: float, position: int, names: list[str], remedy: Change
) -> Claim:
    span_ns, matched, needed = job.step_ns * job.steps(position), int(blame.matched[position]), COLLECTIVES(job.limits)
    least = COST_SHARE(job.limits) * (1 if matched >= needed else 2 if matched >= _FEWER_CALLS * needed else np.inf)
    is_collector = any(re.search(host.GARBAGE_COLLECTION, name) for name in names)
    is_loader = any(re.search(GENERIC.data, name) for name in names)
    general = _COLLECTOR if is_collector else _LOADER if is_loader else _FIXES[cause]
    assumption = {"more-work": _EVENLY, "rotating": "if no rank had that extra work"}.get(cause, _AS_OTHERS)
    return Claim(
        cause=cause,
        message="",
        evidence={"rank": None, "ranks": [], "pid": None, "path": None, "collectives": matched, "last": None}
        | {"share": cost_ns / span_ns, "cost_ns": round(cost_ns), "instead": None, "work": names}
        | {"estimated_speedup": speedup(span_ns, cost_ns)},
        fix=job_fix(job, "straggler", "garbage-collection" if is_collector else cause, general),
        at_stake_ns=round(cost_ns),
        remedy=remedy,
        assumption=assuming(assumption, remedy),
        effort=Effort.SETTING if is_collector or is_loader else Effort.CODE,
        where=worst_wait(job, position, next(iter(names), None)),
        over_threshold=cost_ns >= least * span_ns,
    )


def _spending(member: Member) -> Spending:
    return member.part.spending or Spending({}, {}, has_shapes=False)


def _larger(spent: dict[str, float], others: list[dict[str, float]], extra_ns: float) -> list[str]:
    """The names that hold much of what one rank spends beyond the others."""
    extra = {name: ns - median(other.get(name, 0) for other in others) for name, ns in spent.items()}
    largest = sorted(extra, key=lambda name: -extra[name])[:2]
    whole_ns = max(sum(ns for ns in extra.values() if ns > 0), extra_ns)  # some of it may have no name
    return [shorten(name, 70) for name in largest if extra[name] > _EXPLAINED * whole_ns]


def _extra_host_work(member: Member, peers: list[Member], extra_ns: float) -> list[str]:
    spent = _spending(member).host
    return _larger(spent, [_on_the_same_work(spent, _spending(peer).host) for peer in peers], extra_ns)


def _on_the_same_work(spent: dict[str, float], other: dict[str, float]) -> dict[str, float]:
    """What another rank may have spent under each of one rank's names.

    A name can have the call that fills it in front, on one rank and not on the other. And a rank keeps only its largest
    names, so one that it lacks may be as large as the least of those.
    """
    by_work = Counter[str]()
    for name, ns in other.items():
        by_work[_INNER_CALL.sub("", name)] += round(ns)
    unlisted_ns = min(other.values()) if len(other) >= HOST_NAMES else 0
    alike = {name: other.get(name, by_work[_INNER_CALL.sub("", name)]) for name in spent}
    return {name: ns or unlisted_ns for name, ns in alike.items()}


def _uneven_host_work(job: Job, extra_ns: float) -> list[str]:
    """Work that every rank does in turn adds up, over the ranks, to about the extra work of a step."""
    totals = sum((Counter(_spending(member).host) for member in job.members), Counter[str]())
    near = {name: abs(np.log(ns / extra_ns)) for name, ns in totals.items() if ns > 0}
    return (
        [shorten(name, 70) for name in sorted(near, key=near.__getitem__)[:1] if near[name] < 1] if extra_ns > 0 else []
    )


def _by_label(member: Member) -> dict[str, float]:
    totals: dict[str, float] = {}
    for key, (_, ns) in _spending(member).kernels.items():
        totals[key.partition("\n")[0]] = totals.get(key.partition("\n")[0], 0) + ns
    return totals


def _extra_kernels(member: Member, peers: list[Member], extra_ns: float) -> list[str]:
    return _larger(_by_label(member), list(map(_by_label, peers)), extra_ns)


def _computes_more(member: Member, peers: list[Member], extra_ns: float) -> bool:
    totals = [sum(_by_label(rank).values()) for rank in (member, *peers)]
    return totals[0] - median(totals[1:]) > extra_ns / 2


def _is_slower(work: Work, row: int, member: Member, peers: list[Member]) -> bool:
    """Whether most of the extra time is in runs that a peer has too, and is spread over the whole step."""
    ours, theirs = _spending(member).kernels, _spending(peers[len(peers) // 2]).kernels
    slower = sum(
        min(runs, theirs[key][0]) * (ns / runs - theirs[key][1] / theirs[key][0])
        for key, (runs, ns) in ours.items()
        if key in theirs
    )
    extra = sum(ns for _, ns in ours.values()) - sum(ns for _, ns in theirs.values())
    usual = work.usual
    is_longer = work.times[row] > usual * (1 + _EXPLAINED * (work.times[row].sum() / usual.sum() - 1))
    return slower > extra / 2 and usual[is_longer].sum() >= _THROUGHOUT * usual.sum()


def _per_step(member: Member, part: str) -> float:
    return member.summary.steps.steady_breakdown_ns[part]


RULE = Rule(stage=Stage.TIMING, severity="warning", thresholds=(COLLECTIVES, SHARE, COST_SHARE), job=_check)

"""A job has fewer traces than ranks.

A note about a job, even one of which a single rank is given. Recording only some ranks is common. But a rank that crashed or hung writes
no trace either, and a straggler among the missing ranks cannot be seen.

Traces form one job when their ranks differ, their world sizes and roles agree, and their times overlap.

Evidence: `world_size`, `ranks` (how many are present), `missing` (the first 64).
"""

from collections.abc import Iterator

from traceql.analysis.jobs.grouping import Job
from traceql.detectors._rule import Claim, Rule, Stage
from traceql.model.wording import number_runs
from traceql.vocabulary import FRAMEWORKS

_NAME = "missing-rank"
_LARGEST_WORLD = 1 << 22


def _check(job: Job) -> Iterator[Claim]:
    first = job.digests[0].summary
    if (
        first.rank is None
        or len(job.members) > len(job.digests)
        or not first.world_size
        or first.world_size > _LARGEST_WORLD
    ):
        return
    missing = sorted(set(range(first.world_size)) - {digest.summary.rank for digest in job.digests})
    if missing:
        hints = [known.fixes[_NAME] for known in FRAMEWORKS if known.name in first.frameworks and _NAME in known.fixes]
        yield Claim(
            message=f"{len(job.digests):,} of {first.world_size:,} ranks {'have' if job.digests[1:] else 'has'} a trace; missing: {number_runs(missing)}.",
            evidence={"world_size": first.world_size, "ranks": len(job.digests), "missing": missing[:64]},
            fix=" ".join(
                ["If all were meant to record, check those ranks' logs and their nodes' local disks.", *hints]
            ),
        )


RULE = Rule(stage=Stage.CAPTURE, severity="note", job=_check)

"""The rules that say the same thing of different parts: this one is too large."""

from collections.abc import Callable, Iterator

import polars as pl

from traceql.analysis.replay.changes import Change
from traceql.detectors._rule import Claim, Rule, Scope, Stage, speedup
from traceql.model.thresholds import Threshold
from traceql.model.wording import shorten


def part_rule(
    part: str, limit: Threshold, subject: str, fix: Callable[[Scope], str], assumption: str | None = None
) -> Rule:
    def check(scope: Scope) -> Iterator[Claim]:
        part_ns, traced = int(scope.windows[f"{part}_ns"].sum()), scope.traced
        # Kernels that ran but were not recorded may have hidden all of it.
        is_blind = traced and len(traced.activity.launches) > 0 and not traced.activity.has_launched_work
        if not part_ns or part_ns < limit(scope.limits) * scope.total_ns or is_blind:
            return
        names = scope.process.activities.filter(pl.col("role") == part).group_by("name").agg(pl.sum("duration_ns"))
        place = f", in {shorten(names.sort('duration_ns', 'name')['name'][-1], 70)}" if names.height else ""
        estimate = speedup(scope.total_ns, part_ns)
        yield Claim(
            message=f"{subject} takes {scope.amount(part_ns)}{place}.",
            evidence={"share": part_ns / scope.total_ns, f"{part}_ns": part_ns, "estimated_speedup": estimate},
            fix=fix(scope),
            at_stake_ns=part_ns,
            remedy=Change(without=(part,)),
            estimate=estimate,
            assumption=assumption,
        )

    return Rule(
        stage=Stage.PART,
        severity="warning",
        thresholds=(limit,),
        explains=part,
        concerns=lambda limits: pl.col(f"{part}_ns") >= limit(limits) * pl.col("duration_ns"),
        process=check,
    )

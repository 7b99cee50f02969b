"""How a rule is declared, what it is given, and what it answers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import polars as pl

from traceql.analysis.jobs.grouping import Job
from traceql.analysis.replay.changes import Change
from traceql.analysis.steps.process import Process
from traceql.analysis.steps.traced import TracedProcess
from traceql.analysis.trace import Analysis
from traceql.model.digest import Meaning
from traceql.model.summary import Severity
from traceql.model.thresholds import Limits, Threshold
from traceql.model.wording import duration, percent


class Stage(IntEnum):
    """Rules run in this order, and each learns from its `Scope` what the earlier stages found."""

    CAPTURE = 0  # is the capture sound? These see every step
    PART = 1  # is one part of the steady step too large?
    TIMING = 2  # why is the GPU idle, or the step slow, where no part explains it?
    COST = 3  # could the GPU's own work be less? These need the event tree, and `check` runs them only if asked


@dataclass(kw_only=True)
class Claim:
    """A finding, as far as its rule knows it."""

    message: str
    fix: str
    cause: str | None = None
    severity: Severity | None = None  # if not the rule's own
    evidence: dict[str, Any] = field(default_factory=dict)
    at_stake_ns: int = 0
    pid: int | None = None
    remedy: Change | None = None  # what removes the fault, for the replay
    estimate: float | None = None  # the speed-up by arithmetic, for where there is nothing to replay
    assumption: str | None = None  # completes "Estimate: 2x faster ..."
    among_workers: "Claim | None" = None  # what to say instead if other traces have kernels


@dataclass(frozen=True)
class Scope:
    """One process's steady steps of one serving phase; for the capture's rules, all its windows."""

    rule: str
    analysis: Analysis
    process: Process
    windows: pl.DataFrame
    explained: frozenset[str] = frozenset()  # the parts that a finding is about already
    is_complete: bool = True

    @property
    def limits(self) -> Limits:
        return self.analysis.limits

    @property
    def traced(self) -> TracedProcess | None:
        return self.process if isinstance(self.process, TracedProcess) else None

    @property
    def total_ns(self) -> int:
        return int(self.windows["duration_ns"].sum())

    def fix(self, cause: str | None, general: str, *, replaced: bool = False) -> str:
        """A detected framework's own advice goes before the general one, or takes its place."""
        own = self.analysis.lexicon.advice(self.rule, cause)
        return general if own is None else own if replaced else f"{own} {general}"

    def amount(self, part_ns: float) -> str:
        """`34% of the step (58.1 ms)`."""
        share = percent(part_ns / (self.total_ns or 1))
        if not self.process.has_steps:
            return f"{share} of the capture ({duration(part_ns)})"
        phase = self.windows["phase"][0] if len(self.process.alike) > 1 else None
        return f"{share} of {f'a {phase}' if phase else 'the'} step ({duration(part_ns / self.windows.height)})"


Check = Callable[[Scope], Iterable[Claim]]


@dataclass(frozen=True, kw_only=True)
class Rule:
    stage: Stage
    severity: Severity
    causes: tuple[str, ...] = ()
    thresholds: tuple[Threshold, ...] = ()
    explains: str | None = None  # a part of the breakdown
    means: Meaning | None = None
    concerns: Callable[[Limits], pl.Expr] | None = None  # which steps, for the timeline
    trace: Check | None = None  # run once, on the main process
    process: Check | None = None
    job: Callable[[Job], Iterable[Claim]] | None = None

    @property
    def needs_cost(self) -> bool:
        return self.stage == Stage.COST


def speedup(total_ns: float, saved_ns: float) -> float | None:
    return total_ns / (total_ns - saved_ns) if saved_ns < total_ns else None

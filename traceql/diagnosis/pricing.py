"""What remedies gain on a replay, alone and together."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple, get_args

from msgspec.structs import replace as replace_fields

from traceql.analysis.replay.changes import Change, Side
from traceql.analysis.replay.replay import Replay
from traceql.diagnosis.catalog import rule_named
from traceql.model.findings import holder_words, with_gain
from traceql.model.ranking import NO_GAIN, first_choice
from traceql.model.summary import Finding, Holder, PlannedFix

_PLANNED = 3  # later fixes rest on too many assumptions
_ALL_GONE = 100  # times faster; what is left of the step then is noise
_SAME_TIME = 0.05  # a remedy with so little of its saving left after another was for the same time
_FAR_FROM_SHARE = 2  # times, between the share that a finding states and the share that its fix saves
_MOST_LEFT = 0.6  # of a symptom's saving; curing one of two microbatches leaves half


class Remedy(NamedTuple):
    rule: str
    cause: str | None
    effort: int
    change: Change
    flags: str | None = None  # as options of `whatif`, if they can say it

    @property
    def name(self) -> str:
        return f"{self.rule}/{self.cause}" if self.cause else self.rule


class Pricing:
    """`least` is the speed-up from which a remedy is worth saying."""

    def __init__(self, replay: Replay, least: float) -> None:
        self.replay, self.least = replay, least
        # Each rank of a job asks for the same.
        self._holders: dict[Change, list[Holder]] = {}
        self._both_sides: dict[Change, bool] = {}

    def gain(self, *remedies: Remedy) -> float:
        return self.replay.predict(*(remedy.change for remedy in remedies)).speedup or inf

    def best(self, remedies: Sequence[Remedy]) -> Remedy | None:
        """The one that gains most, or an easier one that gains the same. None if none gains enough."""
        gainful = [remedy for remedy in remedies if self.gain(remedy) >= self.least]
        return first_choice(gainful, lambda remedy: (self.gain(remedy), remedy.effort), NO_GAIN) if gainful else None

    def is_explained_by(self, remedy: Remedy, cause: Remedy) -> bool:
        """Whether another remedy leaves little of this one's gain."""
        if (gain := self.gain(remedy)) < self.least:
            return False
        alone, both = self.gain(cause), self.gain(cause, remedy)
        return both / alone < min(self.least, (1 + gain) / 2) or 1 / alone - 1 / both < _SAME_TIME * (1 - 1 / gain)

    def saves_most_of(self, cause: Remedy, symptom: Remedy) -> bool:
        left = 1 / self.gain(cause) - 1 / self.gain(cause, symptom)
        return left < _MOST_LEFT * (1 - 1 / self.gain(symptom))

    def needs_both_sides(self, remedy: Remedy) -> bool:
        """Whether its part on the GPU alone, and its part on the host alone, each give under half of its gain."""
        if remedy.change not in self._both_sides:
            halves = (remedy._replace(change=replace(remedy.change, side=side)) for side in get_args(Side))
            gain = self.gain(remedy)
            is_needed = gain >= NO_GAIN and all(2 * (self.gain(half) - 1) < gain - 1 for half in halves)
            self._both_sides[remedy.change] = is_needed
        return self._both_sides[remedy.change]

    def priced(self, finding: Finding, remedy: Remedy, *, aside: str = "") -> Finding:
        """A warning whose remedy gains nothing says what holds the step instead. `aside` ends what it says."""
        gain, holder = self.replay.predict(remedy.change).speedup, None
        if (gain or NO_GAIN) < NO_GAIN and finding.severity != "note":
            holder = next(map(holder_words, self.holders_after(remedy)), None)
        elif (
            gain
            and gain >= self.least
            and not rule_named(finding.rule).needs_cost
            and (share := finding.evidence.get("share"))
        ):
            finding = replace_fields(finding, what=finding.what + self._why_not_its_share(remedy, 1 - 1 / gain, share))
        finding = replace_fields(finding, what=finding.what + aside)
        return with_gain(finding, gain, within=self.replay.speedup_range(remedy.change), holder=holder)

    def _why_not_its_share(self, remedy: Remedy, saved: float, share: float) -> str:
        """A gain that is far from the share of the step that its finding states would seem a mistake."""
        if saved > _FAR_FROM_SHARE * share + _SAME_TIME:
            return " More than that is gained, as the fix also shortens work that runs beside the GPU's."
        holder = (
            next(map(holder_words, self.holders_after(remedy)), None)
            if _FAR_FROM_SHARE * saved + _SAME_TIME < share
            else None
        )
        return f" Less than that is gained, as the step is then held {holder}." if holder else ""

    def holders_after(self, remedy: Remedy) -> list[Holder]:
        if remedy.change not in self._holders:
            self._holders[remedy.change] = self.replay.holders(remedy.change)
        return self._holders[remedy.change]

    def plan(self, said: Sequence[Remedy], offered: Sequence[Remedy]) -> list[Remedy]:
        """The first fix is that of a finding. Each later one is the first choice once those before it are made."""
        chosen: list[Remedy] = []
        while len(chosen) < _PLANNED and (so_far := self.gain(*chosen)) < _ALL_GONE:
            needed_ns = self.replay.predict().before_ns / so_far * (1 - 1 / self.least)
            left = [
                remedy
                for remedy in (offered if chosen else said)
                if all(remedy.name != made.name for made in chosen)
                and self.replay.predict(remedy.change).most_saved_ns >= needed_ns
            ]
            if not (gainful := [remedy for remedy in left if so_far * self.least <= self.gain(*chosen, remedy) < inf]):
                break
            chosen.append(first_choice(gainful, lambda remedy: (self.gain(*chosen, remedy), remedy.effort)))
        return chosen

    def planned_fixes(self, plan: Sequence[Remedy]) -> list[PlannedFix]:
        results = (self.replay.predict(*(made.change for made in plan[: done + 1])) for done in range(len(plan)))
        return [
            PlannedFix(remedy.rule, remedy.cause, round(result.after_ns), result.speedup or 1)
            for remedy, result in zip(plan, results, strict=True)
        ]

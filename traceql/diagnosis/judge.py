"""The one judge: price what the rules propose, choose what to say, and plan. A lone process is a job of one rank."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from traceql.analysis.jobs.job import Job
from traceql.analysis.jobs.members import Place
from traceql.analysis.replay.changes import Change
from traceql.analysis.replay.replay import Replay
from traceql.diagnosis.catalog import rule_named
from traceql.diagnosis.claims import claims_of, finding_of, rules_in_order
from traceql.diagnosis.pricing import Pricing, Remedy
from traceql.diagnosis.rule import Claim, Precedence
from traceql.model.digest import Proposal
from traceql.model.findings import with_gain
from traceql.model.settings import Settings, least_speedup
from traceql.model.summary import Finding, PlannedFix
from traceql.model.wording import factor, listing

_LIKE_THE_WORST = 0.1  # of the worst rank's time at stake; a rank with less gets no note for a gain that is others'
_BOTH_SIDES = " The CPU takes almost as long to launch these kernels as the GPU takes to run them. This shortens both."


def job_claims(job: Job) -> list[tuple[str, Claim]]:
    """What the rules say of a job as a whole, those first that take precedence."""
    claims: list[tuple[str, Claim]] = []
    for name, rule in sorted(rules_in_order(), key=lambda named: named[1].takes_precedence_over):
        if rule.takes_precedence_over == Precedence.ALL_ADVICE or not silences_advice(claims):
            claims += [(name, claim) for claim in claims_of(rule.job, job)]
    return claims


def silences_advice(claims: Sequence[tuple[str, Claim]]) -> bool:
    return any(rule_named(name).takes_precedence_over == Precedence.ALL_ADVICE for name, _ in claims)


class Judge:
    """Of processes that are replayed together, or of one. `claims` are those about them all.

    A rank that only waits gets no gain of its own: the remedy of the rank that it waits for explains that time.
    `lacks_peers` is for part of a job: some of the ranks that these wait for are not replayed with them.
    """

    def __init__(
        self,
        places: Sequence[Place],
        replay: Replay | None,
        settings: Settings,
        claims: Sequence[tuple[str, Claim]] = (),
        *,
        lacks_peers: bool = False,
    ) -> None:
        self.places, self.replay, self._lacks_peers = places, replay, lacks_peers
        self._pricing = Pricing(replay, least_speedup(settings)) if replay else None
        self._has_cost = all(place.digest.summary.has_cost for place in places)
        self.findings: list[Finding] = []  # about them all
        self.of_places: list[list[Finding]] = [[] for _ in places]
        self.offered: list[Remedy] = []  # of each rule, that of its finding comes first
        self.explained: list[Remedy] = []  # for time that a finding about them all has
        self._said: list[Remedy] = []
        self._superseding: dict[Remedy, str] = {}
        self._causes: list[tuple[Remedy, Finding]] = []
        self._unsaid: dict[Remedy, tuple[list[Finding], Finding]] = {}  # where to say it, should it be planned
        for name, claim in claims:
            self._judge_claim(name, claim)
        proposed = self._proposals(replaced={name for name, claim in claims if claim.remedy})
        for name, by_remedy in proposed.items():
            self._judge_rule(name, {remedy: ranks for remedy, ranks in by_remedy.items() if not _is_alternative(ranks)})
        for by_remedy in proposed.values():
            for ranks in filter(_is_alternative, by_remedy.values()):
                self._judge_alternative(ranks)
        for remedy, rule in self._superseding.items():
            self._supersede(remedy, rule)

    def _judge_claim(self, name: str, claim: Claim) -> None:
        rule, finding, pricing = rule_named(name), finding_of(name, claim, None), self._pricing
        if claim.remedy is None or pricing is None:
            self.findings += [finding] * claim.over_threshold
            return
        remedy = Remedy(name, claim.cause, claim.effort, claim.remedy)
        if cause := self._cause_of(remedy):
            if claim.over_threshold:  # so that --fail-on still knows of it
                cause.evidence.setdefault("explains", []).append(name)
            return
        self.offered.append(remedy)
        is_gainful = pricing.gain(remedy) >= pricing.least and (self._has_cost or claim.over_threshold)
        if is_gainful or (claim.over_threshold and not rule.needs_gain):
            self.findings.append(pricing.priced(finding, remedy))
            self._said.append(remedy)
            if rule.takes_precedence_over == Precedence.SAME_TIME:
                self._causes.append((remedy, self.findings[-1]))
        else:
            self._unsaid[remedy] = self.findings, finding

    def _cause_of(self, remedy: Remedy) -> Finding | None:
        """The finding about them all that is for the same time as a remedy, which is then set aside."""
        for cause, finding in self._causes:
            if self._pricing and self._pricing.is_explained_by(remedy, cause):
                self.explained.append(remedy)
                return finding
        return None

    def _proposals(self, replaced: set[str]) -> dict[str, dict[str, dict[int, Proposal]]]:
        """By rule, then by remedy, then by the place's position. What has no remedy is said at once."""
        proposed: dict[str, dict[str, dict[int, Proposal]]] = defaultdict(lambda: defaultdict(dict))
        for position, place in enumerate(self.places):
            for proposal in place.part.proposals:
                if proposal.remedy is None:
                    self.of_places[position].append(proposal.finding)
                elif proposal.needs_all_ranks and self._lacks_peers:
                    is_said = not (
                        proposal.is_alternative or proposal.finding.gain_only or proposal.finding.rule in replaced
                    )
                    self.of_places[position] += [with_gain(proposal.finding, None)] * is_said
                elif proposal.finding.rule not in replaced or proposal.is_alternative:
                    proposed[proposal.finding.rule][proposal.remedy][position] = proposal
        return proposed

    def _remedy(self, ranks: dict[int, Proposal]) -> Remedy | None:
        """What some ranks propose alike, if it can be priced and is not for time that is explained already."""
        proposal = next(iter(ranks.values()))
        models = (self.places[position].part.model for position in ranks)
        if not self._pricing or not any(model and proposal.remedy in model.effects for model in models):
            return None
        finding, change = proposal.finding, Change(effects=(proposal.remedy or "",))
        remedy = Remedy(finding.rule, finding.cause, finding.effort, change, proposal.flags)
        return None if self._cause_of(remedy) else remedy

    def _judge_rule(self, name: str, by_remedy: dict[str, dict[int, Proposal]]) -> None:
        """A rank gets one finding of a rule: the cause that gains most or, if none gains, its first."""
        rule, pricing = rule_named(name), self._pricing
        remedies = {key: remedy for key, ranks in by_remedy.items() if (remedy := self._remedy(ranks))}
        best = pricing and pricing.best(list(remedies.values()))
        self.offered += sorted(remedies.values(), key=lambda remedy: remedy != best)
        leading = next((_most_affected(by_remedy[key]) for key in remedies if remedies[key] == best), {})
        for position in sorted({position for ranks in by_remedy.values() for position in ranks}):
            proposals = [each for each in self.places[position].part.proposals if each.remedy in by_remedy]
            proposal = leading.get(position, proposals[0])
            remedy = remedies.get(proposal.remedy or "")
            if position in leading or not (proposal.finding.gain_only or rule.needs_gain):
                others = [remedies[each.remedy] for each in proposals if each.remedy in remedies]
                self._say(position, proposal, remedy, [other for other in others if other != remedy])
            elif remedy and rule.needs_cost and position in _most_affected(by_remedy[proposal.remedy or ""]):
                self._unsaid.setdefault(remedy, (self.of_places[position], proposal.finding))

    def _say(self, position: int, proposal: Proposal, remedy: Remedy | None, others: Sequence[Remedy] = ()) -> None:
        finding, pricing = proposal.finding, self._pricing
        if not remedy or not pricing:  # an estimate from shares would promise what the job's finding does already
            self.of_places[position].append(with_gain(finding, None) if self._causes else finding)
            return
        also = ""
        if gains := {other.cause: gain for other in others if (gain := pricing.gain(other)) >= pricing.least}:
            words = listing(f"{cause} ({factor(gain)})" for cause, gain in gains.items())
            finding = replace(finding, evidence=finding.evidence | {"other_causes": gains})
            also = f" Also worth fixing: {words}."
        if proposal.has_both_sides and pricing.needs_both_sides(remedy):
            finding = replace(finding, what=finding.what + _BOTH_SIDES)
        self.of_places[position].append(pricing.priced(finding, remedy, aside=also))
        self._said += [remedy] * (remedy not in self._said)
        self._superseding |= {remedy: proposal.supersedes} if proposal.supersedes else {}

    def _supersede(self, cause: Remedy, rule: str) -> None:
        """Drop a rule's findings if the remedy of their cause saves most of their time."""
        symptom = next((remedy for remedy in self._said if remedy.rule == rule), None)
        if not symptom or not self._pricing or not self._pricing.saves_most_of(cause, symptom):
            return
        for finding in (finding for said in self.of_places for finding in said if finding.rule == cause.rule):
            finding.evidence = finding.evidence | {"explains": [rule]}
        self._drop(rule)
        self.explained += [remedy for remedy in self.offered if remedy.rule == rule]
        self.offered = [remedy for remedy in self.offered if remedy.rule != rule]

    def _drop(self, rule: str) -> None:
        self._said = [said for said in self._said if said.rule != rule]
        for findings in (self.findings, *self.of_places):
            findings[:] = [finding for finding in findings if finding.rule != rule]

    def _judge_alternative(self, ranks: dict[int, Proposal]) -> None:
        """It takes the place of its rule's finding if it gains more than every finding does."""
        if not (pricing := self._pricing) or not (remedy := self._remedy(ranks)):
            return
        if pricing.gain(remedy) <= max([pricing.least, *map(pricing.gain, self._said)]):
            self.offered.append(remedy)
            return
        self.offered.insert(0, remedy)
        self._drop(remedy.rule)
        for position, proposal in ranks.items():
            self._say(position, proposal, remedy)

    def make_plan(self) -> list[PlannedFix]:
        """A planned fix needs its words, so this may add notes to the findings."""
        is_empty = any("empty" in place.digest.meanings for place in self.places)
        if not (pricing := self._pricing) or not self._has_cost or is_empty:
            return []
        plan = pricing.plan(self._said, self.offered)
        for remedy in (remedy for remedy in plan if remedy in self._unsaid):
            findings, finding = self._unsaid.pop(remedy)
            findings.append(pricing.priced(replace(finding, severity="note", gain_only=True), remedy))
        return pricing.planned_fixes(plan)


def _is_alternative(ranks: dict[int, Proposal]) -> bool:
    return any(proposal.is_alternative for proposal in ranks.values())


def _most_affected(ranks: dict[int, Proposal]) -> dict[int, Proposal]:
    least_ns = _LIKE_THE_WORST * max(proposal.finding.at_stake_ns for proposal in ranks.values())
    return {
        position: proposal
        for position, proposal in ranks.items()
        if proposal.finding.at_stake_ns >= least_ns or not proposal.finding.gain_only
    }


def replay_alone(place: Place) -> Replay | None:
    """None where its times say nothing about a step."""
    model = place.part.model
    return Replay.alone(model) if model and place.digest.summary.has_cost and place.digest.summary.is_timed else None

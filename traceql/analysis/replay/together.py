"""Replay the ranks of a job together: a collective ends when its last rank has arrived."""

from collections import Counter, defaultdict
from statistics import median

from traceql.analysis.replay.changes import Change, plan_for
from traceql.analysis.replay.replay import Prediction, Replay
from traceql.analysis.replay.run import Plan, Run
from traceql.analysis.steps.process import last_regime
from traceql.analysis.steps.traced import TracedProcess

Meeting = dict[int, int]  # each rank's node, by the rank's position
_AGREE_NS, _AGREE_SHARE = 1e6, 0.2  # the ends of one collective lie this close on all its ranks


def same_steps(lead: Replay, process: TracedProcess) -> Replay:
    """Ranks agree on a step's own number even where their captures began at different steps."""
    names, steps = lead.window["name"], process.steps
    if not steps.height:
        return Replay(process, process.typical)
    is_numbered = steps["name"].is_unique().all() and names.is_in(steps["name"].implode()).all()
    column = "name" if is_numbered else "step"
    return Replay(
        process, last_regime(process.typical), steps.filter(steps[column].is_in(lead.window[column].implode()))
    )


class Together:
    """The first rank is the one whose step is reported."""

    def __init__(self, ranks: list[Replay]) -> None:
        self.ranks = ranks
        found: defaultdict[tuple[object, ...], Meeting] = defaultdict(dict)
        for position, rank in enumerate(ranks):
            kernels, seen = rank.process.frames["kernels"], Counter[tuple[object, ...]]()
            collectives = [(index, node) for index, node in enumerate(rank.graph.nodes) if node.kind == "communication"]
            described = kernels.select("collective", "group", "group_ranks")[[node.row or 0 for _, node in collectives]]
            for (index, node), key in zip(collectives, described.rows(), strict=True):
                if key[0] != "send_recv":  # nothing says which send meets which receive
                    seen[node.step, *key] += 1
                    found[node.step, *key, seen[node.step, *key]][position] = index
        meetings = [meeting for meeting in found.values() if len(meeting) > 1]
        self._offsets = [self._offset(position, meetings) for position in range(len(ranks))]
        self.meetings = [meeting for meeting in meetings if self._agree(meeting)]

    def _offset(self, position: int, meetings: list[Meeting]) -> float:
        """Hosts' clocks differ, but a collective ends at the same moment everywhere."""
        ours, theirs = self.ranks[position].graph.nodes, self.ranks[0].graph.nodes
        shared = [ours[one[position]].end - theirs[one[0]].end for one in meetings if position in one and 0 in one]
        return (
            median(shared)
            if shared
            else ours[self.ranks[position].graph.ends[-1]].end - theirs[self.ranks[0].graph.ends[-1]].end
        )

    def _times(self, meeting: Meeting) -> list[tuple[float, float]]:
        nodes = (
            (self.ranks[position].graph.nodes[index], self._offsets[position]) for position, index in meeting.items()
        )
        return [(node.start - offset, node.end - offset) for node, offset in nodes]

    def _agree(self, meeting: Meeting) -> bool:
        starts, ends = zip(*self._times(meeting), strict=True)
        return bool(
            max(starts) <= min(ends)
            and max(ends) - min(ends) <= max(_AGREE_NS, _AGREE_SHARE * (max(ends) - min(starts)))
        )

    def _plans(self, change: Change) -> list[Plan]:
        """A matched collective costs only what is left once its last rank has arrived."""
        plans = [plan_for(rank.process, rank.graph, change) for rank in self.ranks]
        for meeting in self.meetings:
            times = self._times(meeting)
            arrived = max(start for start, _ in times)
            for (position, index), (start, end) in zip(meeting.items(), times, strict=True):
                plans[position].costs[index] *= (end - arrived) / (end - start) if end > start else 0
        return plans

    def predict(self, change: Change) -> Prediction:
        runs = [Run(rank.graph, plan) for rank, plan in zip(self.ranks, self._plans(change), strict=True)]
        meets = "communication" not in change.without
        for meeting in (
            sorted(self.meetings, key=lambda one: max(start for start, _ in self._times(one))) if meets else ()
        ):
            # One that a rank has already passed was launched in another order there, and keeps its own cost.
            present = {position: index for position, index in meeting.items() if len(runs[position].ends) <= index}
            arrivals = {}
            for position, index in present.items():
                run = runs[position].advance(index + 1)
                arrivals[position] = run.ends[index] - run.plan.costs[index] - self._offsets[position]
            for position, index in present.items():
                runs[position].ends[index] += max(arrivals.values()) - arrivals[position]
        return self.ranks[0].outcome(runs[0].advance())

    def without_straggler(self, change: Change) -> tuple[Prediction, Replay]:
        """If every rank ran as the median one, none would wait for another."""
        waited = [0.0] * len(self.ranks)
        for meeting in self.meetings:
            for position, index in meeting.items():
                waited[position] += self.ranks[position].graph.nodes[index].cost
        middle = sorted(range(len(waited)), key=waited.__getitem__)[len(waited) // 2]
        rank = self.ranks[middle]
        return rank.outcome(Run(rank.graph, self._plans(change)[middle]).advance()), rank

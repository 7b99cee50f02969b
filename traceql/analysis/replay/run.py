"""Run a graph, and walk back along what held each node up."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

from traceql.analysis.replay.graph import Edge, Graph, Node, Role


class Plan(NamedTuple):
    """A graph's costs, holds and edges after a change."""

    costs: list[float]
    holds: list[float]
    edges: list[list[Edge]]
    left_at: dict[int, int]  # for host work that is partly removed, a time in the part that stays

    @classmethod
    def of(cls, graph: Graph) -> "Plan":
        nodes = graph.nodes
        return cls([node.cost for node in nodes], [node.hold for node in nodes], [node.edges for node in nodes], {})


class Piece(Struct, gc=False):
    step: int
    kind: str
    start: float
    end: float
    node: Node
    at: int | None  # for host work, the recorded time that says what it is
    is_own: bool  # the node's own work, rather than a delay before it


class Run:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph, self.plan = graph, plan
        self.ends: list[float] = []
        self._ready: list[float] = []
        self._binding: list[Edge | None] = []

    def advance(self, stop: int | None = None) -> "Run":
        """Up to the node `stop`, or to the end."""
        nodes, (costs, holds, edges, _), ends = self.graph.nodes, self.plan, self.ends
        for index in range(len(ends), len(nodes) if stop is None else stop):
            ready, binding = 0.0, None
            for edge in edges[index]:
                source, delay = edge.source, edge.delay
                if delay < 0 and (recorded := nodes[source].cost) and nodes[source].role:
                    delay *= costs[source] / recorded
                if binding is None or ends[source] + delay > ready:
                    ready, binding = ends[source] + delay, edge
            self._ready.append(ready)
            self._binding.append(binding)
            ends.append(ready + holds[index] + costs[index])
        return self

    def between(self, nodes: list[int]) -> list[float]:
        return [self.ends[later] - self.ends[earlier] for earlier, later in pairwise(nodes)]

    def path(self, step: int) -> Iterator[Piece]:
        """The pieces that tile a step, from its end backwards."""
        nodes, ends, holds = self.graph.nodes, self.ends, self.plan.holds
        index, floor = self.graph.ends[step + 1], ends[self.graph.ends[step]]
        now = ends[index]
        while now > floor:
            node, edge, ready = nodes[index], self._binding[index], self._ready[index]
            at = self.plan.left_at.get(index, round((node.start + node.end) / 2)) if node.role == Role.HOST else None
            if edge is None:
                yield Piece(step, node.kind, floor, now, node, at, node.role != Role.EARLIER)
                return
            reaches = (
                (ready + holds[index], node.kind, True),
                (ready, "wait", False),
                (ends[edge.source], edge.kind, False),
            )
            for start, kind, is_own in reaches:
                if start < now > floor:
                    yield Piece(step, kind, start := max(start, floor), now, node, at, is_own)
                    now = start
            index = edge.source

"""The graph that is replayed. A node starts when its last edge lets it, then waits for `hold`, then runs for `cost`."""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

import polars as pl
from msgspec import Struct


class Role(IntEnum):
    EARLIER = 0  # what was under way before the first replayed step; it ends at a fixed time
    HOST = 1  # the host's work between two calls
    ISSUE = 2  # a call hands work over
    RETURN = 3  # a blocking call returns
    RECORD = 4
    MARKER = 5
    STEP_END = 6


EARLIER, HOST, ISSUE, RETURN, RECORD, MARKER, STEP_END = Role  # looking a member up costs as much as making a node


class Edge(Struct, frozen=True, order=True, gc=False):
    """From the end of `source`. A negative delay is an overlap, and shrinks with the source."""

    source: int
    delay: float = 0.0
    kind: str = "wait"


class Node(Struct, gc=False):
    role: Role
    step: int
    start: float  # as recorded
    end: float
    edges: list[Edge]
    cost: float = 0.0
    kind: str = "host"
    name: str | None = None
    hold: float = 0.0  # recorded time that no edge explains
    row: int | None = None  # of a record, in `activity.gpu`
    stream: object = None


@dataclass
class Graph:
    """Every edge comes from an earlier node."""

    nodes: list[Node] = field(default_factory=list)
    markers: list[int] = field(default_factory=list)  # where each pass begins, and where the last ends
    ends: list[int] = field(default_factory=list)  # where the first step begins, and where each ends

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    @cached_property
    def recorded(self) -> tuple[list[float], list[float], list[list[Edge]]]:
        """Each node's cost, hold and edges."""
        nodes = self.nodes
        return [node.cost for node in nodes], [node.hold for node in nodes], [node.edges for node in nodes]

    @cached_property
    def times(self) -> pl.DataFrame:
        """Each `node` with its `role`, as recorded."""
        nodes = self.nodes
        columns = {"start_ns": [node.start for node in nodes], "end_ns": [node.end for node in nodes]}
        rows = pl.DataFrame(columns, dict.fromkeys(columns, pl.Float64)).select(pl.all().round().cast(pl.Int64))
        return rows.with_columns(role=pl.Series([node.role for node in nodes], dtype=pl.Int64)).with_row_index("node")

"""Collectives run while no compute does.

A warning when `communication` is 20% of the steady step. A collective's kernel also runs while it waits for its peers, so
this can be a slow network, too little overlap, or one late rank. Inspect all ranks together: `straggler` tells the last
apart. The `collectives` table has the bus bandwidth. On the CPU, the time is that in which a `gloo` collective runs and
no operator does.

Evidence: `share`, `communication_ns`, `estimated_speedup`.
"""

from traceql.detectors._parts import part_rule
from traceql.model.thresholds import Threshold
from traceql.vocabulary.advice import RULE_OUT_STRAGGLER

SHARE = Threshold("communication-share", 0.2, "Share of the steady step spent in exposed communication")
_FIX = (
    "Overlap collectives with compute, or communicate less often (larger buckets, gradient accumulation)."
    + RULE_OUT_STRAGGLER
)

RULE = part_rule(
    "communication",
    SHARE,
    "Communication not hidden by compute",
    lambda scope: scope.fix(None, _FIX),
    "if it took no time",
)

"""Collectives run while no compute does.

A warning when `communication` is 20% of working time. A collective's kernel also runs while it waits for its peers, so
this can be a slow network, too little overlap, or one late rank. Inspect all ranks together: `straggler` tells the last
apart. The `collectives` table has the bus bandwidth.

Evidence: `share`, `communication_ns`, `estimated_speedup`.
"""

from collections.abc import Iterator

from traceql.analysis.steps.process import Process
from traceql.analysis.trace import Analysis
from traceql.detectors._shared import part_too_large
from traceql.model.summary import Finding

_FIX = (
    "Inspect all ranks together to rule out a straggler; then overlap collectives with compute, or communicate less "
    "often (larger buckets, gradient accumulation)."
)


def check_process(analysis: Analysis, process: Process) -> Iterator[Finding]:
    return part_too_large(
        process,
        "exposed-communication",
        "communication",
        analysis.limits.communication_share,
        "Communication not hidden by compute",
        _FIX,
    )

"""CUDA graphs were recorded whole, so the kernels inside them are missing.

A note, when graph-level records are a tenth of GPU time. Step times and the breakdown are right, because a graph counts
as compute. The kernel tables and `--require-kernel` see only the kernels that ran outside graphs.

Record with `nsys profile --cuda-graph-trace=node` to see inside; it costs more overhead.

Evidence: `graphs`, `graph_ns`, `share`.
"""

from collections.abc import Iterator

from traceql.analysis import intervals
from traceql.analysis.trace import Analysis
from traceql.model.frames import GPU_FRAMES
from traceql.model.summary import Finding
from traceql.model.wording import duration, percent, plural


def check_trace(analysis: Analysis) -> Iterator[Finding]:
    graphs = analysis.frames["graphs"]
    if not (graph_ns := intervals.length(graphs)) or analysis.frames["kernels"].is_empty():
        return
    share = graph_ns / sum(intervals.length(analysis.frames[name]) for name in GPU_FRAMES)
    if share >= analysis.limits.graph_share:
        yield Finding(
            rule="graphs-hide-kernels",
            severity="note",
            message=f"{percent(share)} of GPU time ({duration(graph_ns)}) is in {plural(graphs.height, 'CUDA graph')} "
            "recorded whole; the kernel tables leave out what ran inside.",
            evidence={"graphs": graphs.height, "graph_ns": graph_ns, "share": share},
            fix="Record with nsys profile --cuda-graph-trace=node.",
            at_stake_ns=graph_ns,
        )

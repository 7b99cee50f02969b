"""The trace records CUDA graphs being built, not run.

A note, when most launches are made while a graph is being captured. Such launches run nothing, so the GPU is idle by
design, and no rule about time is applied. A loop that captures each pass anew to update its graph, and then launches
it, is at work, and gets no such note.

    $ traceql inspect building.json.gz                               # says nothing about speed
    $ traceql inspect serving.json.gz --graph-trace building.json.gz  # its use

It is still of use: pass it as `--graph-trace` with a trace that replays those graphs, and their kernels get their
operators, modules and shapes.

Evidence: `graphs`, `captured_launches`, `share`.
"""

from collections.abc import Iterator

from traceql.diagnosis.rule import Claim, Rule, Scope, Stage
from traceql.model.thresholds import Threshold
from traceql.model.wording import percent, plural
from traceql.vocabulary import host

SHARE = Threshold("graph-capture-share", 0.5, "Share of the launches that build graphs")


def _check(scope: Scope) -> Iterator[Claim]:
    activities = [process.activity for process in scope.analysis.traced]
    if not (graphs := sum(activity.graph_captures.height for activity in activities)):
        return
    calls = sum(len(activity.launch_starts) for activity in activities)
    captured = calls - sum(len(activity.launches) for activity in activities)
    replays, updates = (
        sum(activity.api_calls.matching(pattern).height for activity in activities)
        for pattern in (host.GRAPH_LAUNCH, host.GRAPH_UPDATE)
    )
    # Warm-up runs come with every capture, so half of the launches is much.
    if captured and captured >= SHARE(scope.limits) * calls and replays <= graphs - updates:
        yield Claim(
            message=f"{percent(captured / calls)} of the launches ({captured:,}) build {plural(graphs, 'CUDA graph')} and run "
            "nothing, so its times say nothing about a step.",
            evidence={"graphs": graphs, "captured_launches": captured, "share": captured / calls},
            fix="Record while the graphs are replayed, and pass this trace as --graph-trace to name their kernels.",
        )


RULE = Rule(stage=Stage.CAPTURE, severity="note", thresholds=(SHARE,), means="not-timed", trace=_check)

"""The sentences that several sections share."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping

from traceql.analysis.jobs.overview import Shared, Spread, shared_findings
from traceql.model.endings import DUMP, SNAPSHOT
from traceql.model.findings import holder_words
from traceql.model.runs import ComparisonReport
from traceql.model.summary import PARTS, SEVERITIES, Finding, Holder, Report, TraceSummary
from traceql.model.wording import duration, listing, plural, shorten
from traceql.reports.sections import Bar, Slice

_MEAN_APART = 0.1  # gains are about the mean step, so it is given where it is this far from the median
# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {
    "compute": "#009E73",
    "communication": "#0072B2",
    "weight_sync": "#CC79A7",
    "offload": "#D55E00",
    "data": "#E69F00",
    "other": "#999999",
    "waiting": "#56B4E9",  # the part of a job's communication in which it waits for a rank
}


def part_name(part: str, *, on_gpu: bool = False) -> str:
    """Where a GPU was traced, the time that no part claims is its idle time."""
    return "idle" if on_gpu and part == "other" else part.replace("_", " ")


def title(finding: Finding) -> str:
    return finding.rule + (f" ({finding.cause})" if finding.cause else "")


def heading(shared: Shared) -> str:
    return (f"{shared.who}: " if shared.who else "") + title(shared.finding)


def body(shared: Shared, words: str | None = None) -> str:
    return (f"[{shared.example}] " if shared.example else "") + (words or shared.finding.message)


def findings_of(report: Report) -> list[Shared]:
    return shared_findings(report.traces, report.findings)


def verdict(report: Report) -> tuple[str, str]:
    """The worst severity, or `ok`, and a few words."""
    counts = Counter(shared.finding.severity for shared in findings_of(report))
    words = [plural(counts[severity], severity) for severity in SEVERITIES if counts[severity]]
    if report.errors:
        return "error", ", ".join([plural(len(report.errors), "unusable input"), *words])
    worst = next((severity for severity in SEVERITIES[:2] if counts[severity]), "ok")
    if worst != "ok":
        return worst, ", ".join(words)
    # It says what was checked, and no more.
    traces = report.traces
    if traces and all(trace.format in (DUMP, SNAPSHOT) for trace in traces):
        return worst, ", ".join(["no hang is seen" if traces[0].format == DUMP else "no allocation failed", *words])
    timed = any(trace.is_timed and (trace.steps.steady or trace.gpu_busy_ns) for trace in traces)
    checked = ["capture complete"] * all(trace.has_timeline for trace in traces) + ["no timing warnings"] * timed
    return worst, ", ".join([*checked, *words]) or "no steps to judge"


def source(trace: TraceSummary) -> str:
    rank = (
        None
        if trace.rank is None
        else f"rank {trace.rank}" + (f" of {trace.world_size}" if (trace.world_size or 0) > 1 else "")
    )
    facts = (trace.format_title, duration(trace.duration_ns), rank, *trace.frameworks[:3], *trace.gpus[:2])
    return ", ".join(shorten(fact, 40) for fact in facts if fact)


def contents(trace: TraceSummary) -> str:
    counts = trace.counts
    if not trace.has_timeline:
        return f"{plural(counts['timers'], 'timer')}; kernels and GPU time unknown"
    nouns = (("copies", "copy", "copies"), ("graphs", "graph", "graphs"), ("api_calls", "API call", "API calls"))
    parts = [plural(counts["kernels"], "kernel"), *(plural(counts[key], *noun) for key, *noun in nouns if counts[key])]
    if len(trace.processes) > 1:
        parts.append(plural(len(trace.processes), "process", "processes"))
    text = ", ".join(parts) + (f"; GPU busy {duration(trace.gpu_busy_ns)}" if trace.gpu_busy_ns else "")
    text += ", summed over its GPUs" if trace.gpu_busy_ns > trace.duration_ns else ""
    if trace.untimed:
        which = listing(f"{name.replace('_', ' ')}: {count:,}" for name, count in trace.untimed.items())
        text += f"; {plural(sum(trace.untimed.values()), 'untimed event')} left out of all times ({which})"
    return text


def steps(trace: TraceSummary) -> str:
    summary = trace.steps
    tries = " or ".join(f"--step {shlex.quote(pattern)}" for pattern in trace.step_candidates)
    if not summary.count:
        whole = f", so the capture is analysed whole ({duration(summary.working_ns)})" if summary.working_ns else ""
        advice = f"; try {tries}" if tries else "; mark them with ranges, and name those with --step"
        return f"no steps{whole}" + advice * trace.has_timeline
    counts = {"idle": summary.idle, "warm-up": summary.warmup, "unrecorded": summary.unrecorded}
    aside = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    text = plural(summary.count, "step") + (f" ({aside})" if aside else "")
    median_ns = summary.median_ns if summary.steady_median_ns is None else summary.steady_median_ns
    if median_ns is not None and len(trace.serving) < 2:
        text += f"{', median' if summary.count > 1 else ' of'} {duration(median_ns)}"
        mean_ns = sum(summary.steady_breakdown_ns.values())
        if mean_ns and not summary.cycle_ns and abs(mean_ns - median_ns) > _MEAN_APART * median_ns:
            text += f", mean {duration(mean_ns)}"
    text += f", {duration(summary.cycle_ns)} a step over a cycle of {summary.cycle_steps}" if summary.cycle_ns else ""
    text += (
        f", not counting {duration(summary.backlog_ns)} in which the GPU finished earlier work"
        if summary.backlog_ns
        else ""
    )
    text += (
        f" (inferred from {shorten(summary.backlog_call, 40)}; no such work was recorded)"
        if summary.backlog_call
        else ""
    )
    text += f", in process {summary.pid}" if len(trace.processes) > 1 else ""
    if summary.inferred:
        return f"{text}, inferred from {shorten(summary.marker or '', 50)}; override with --step REGEX"
    text += f", marked by {shorten(summary.marker, 24)}" if summary.marker else ""
    return text + (f"; the optimizer runs again and again in it, so try {tries}" if tries else "")


def marker_number(name: str | None) -> int | None:
    found = re.fullmatch(r"\D*?(\d{1,18})", name or "")
    return int(found[1]) if found else None


def offloads(trace: TraceSummary) -> bool:
    """Otherwise its `offload` is only copies, such as a batch's."""
    return trace.offloads or any(finding.rule == "offload-dominated" for finding in trace.findings)


def bar(parts: Mapping[str, int], count: int, *, on_gpu: bool, offloads: bool = True) -> Bar:
    """`parts` are summed over `count` steps."""
    whole = sum(parts.values())
    names = {part: part_name(part, on_gpu=on_gpu) for part in PARTS} | ({} if offloads else {"offload": "copies"})
    return Bar(
        [Slice(part, names[part], parts[part] / whole, duration(parts[part] / count)) for part in PARTS if parts[part]]
    )


def held_by(holders: list[Holder]) -> str:
    """`71% by compute (gemm 30%), 22% by communication`."""
    large = [holder for holder in holders[:4] if holder.share >= 0.03]
    return ", ".join(holder_words(holder, named=at < 2) for at, holder in enumerate(large))


def spread(of_ranks: Spread) -> str:
    text = (
        f"{of_ranks.role + ': ' if of_ranks.role else ''}median {duration(of_ranks.median_ns)} over "
        f"{plural(of_ranks.traces, 'trace')}"
    )
    if (fastest := duration(of_ranks.fastest_ns)) != (slowest := duration(of_ranks.slowest_ns)):
        text += f", from {fastest} to {slowest}"
    outliers = listing((f"{label} ({duration(time)})" for label, time in of_ranks.outliers), 3)
    return text + (f"; outliers: {outliers}" if outliers else "")


def comparable_parts(report: ComparisonReport) -> dict[str, tuple[int, int]]:
    """Each part's mean before and after. What a log cannot tell counts as `other` on both sides, and only there."""
    runs = (report.before, report.after)
    unknown = [*report.before.unknown, *report.after.unknown]
    on_gpu = not unknown and all(run.breakdown_ns["compute"] and not run.on_cpu for run in runs)
    times = {
        part: [
            sum(run.breakdown_ns[merged] for merged in ({"other", *unknown} if part == "other" else [part]))
            for run in runs
        ]
        for part in PARTS
        if part not in unknown
    }
    return {
        "copies" if part == "offload" and not report.offloads else part_name(part, on_gpu=on_gpu): (before, after)
        for part, (before, after) in times.items()
        if before or after
    }


def function(place: str | None) -> str:
    """Without the directories above the file's own."""
    return "/".join(place.split("/")[-2:]) if place else "(no stack was recorded)"

"""The sentences that the terminal, Markdown and HTML reports share."""

from collections import Counter

from traceql.analysis.jobs.overview import Shared, Spread, shared_findings
from traceql.model.summary import PARTS, SEVERITIES, ComparisonReport, Finding, Report, RunSummary, StepSummary, TraceSummary
from traceql.model.wording import duration, listing, percent, plural, shorten

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {
    "compute": "#009E73",
    "communication": "#0072B2",
    "weight_sync": "#CC79A7",
    "offload": "#D55E00",
    "data": "#E69F00",
    "other": "#999999",
}
VERDICT_LEVELS = {"faster": "ok", "slower": "error", "same": "note", "unsure": "warning"}
_FORMATS = {"chrome": "Chrome trace", "nsys": "nsys export", "log": "log"}


def part_name(part: str) -> str:
    return part.replace("_", " ")


def title(finding: Finding) -> str:
    return finding.rule + (f" ({finding.cause})" if finding.cause else "")


def heading(shared: Shared) -> str:
    return (f"{shared.who}: " if shared.who else "") + title(shared.finding)


def body(shared: Shared) -> str:
    return (f"[{shared.example}] " if shared.example else "") + shared.finding.message


def findings_of(report: Report) -> list[Shared]:
    return shared_findings(report.traces, report.findings)


def verdict(report: Report) -> tuple[str, str]:
    """The worst severity, or `ok`, and a few words."""
    counts = Counter(shared.finding.severity for shared in findings_of(report))
    words = [plural(counts[severity], severity) for severity in SEVERITIES if counts[severity]]
    if report.errors:
        return "error", ", ".join([plural(len(report.errors), "unreadable path"), *words])
    worst = next((severity for severity in SEVERITIES[:2] if counts[severity]), "ok")
    return worst, ", ".join(words if worst != "ok" else ["no problems found", *words])


def source(trace: TraceSummary) -> str:
    rank = (
        None
        if trace.rank is None
        else f"rank {trace.rank}" + (f" of {trace.world_size}" if (trace.world_size or 0) > 1 else "")
    )
    facts = (_FORMATS[trace.format], duration(trace.duration_ns), rank, *trace.frameworks[:3], *trace.gpus[:2])
    return ", ".join(shorten(fact, 40) for fact in facts if fact)


def contents(trace: TraceSummary) -> str:
    counts = trace.counts
    if trace.format == "log":
        return f"{plural(counts['timers'], 'timer')}; kernels and GPU time unknown"
    nouns = (("copies", "copy", "copies"), ("graphs", "graph", "graphs"), ("api_calls", "API call", "API calls"))
    parts = [plural(counts["kernels"], "kernel"), *(plural(counts[key], *noun) for key, *noun in nouns if counts[key])]
    if len(trace.processes) > 1:
        parts.append(plural(len(trace.processes), "process", "processes"))
    text = ", ".join(parts) + (f"; GPU busy {duration(trace.gpu_busy_ns)}" if trace.gpu_busy_ns else "")
    if trace.untimed:
        which = listing(f"{name.replace('_', ' ')}: {count:,}" for name, count in trace.untimed.items())
        text += f"; {plural(sum(trace.untimed.values()), 'untimed event')} left out of all times ({which})"
    return text


def steps(trace: TraceSummary) -> str:
    own = trace.steps
    if not own.count:
        whole = f", so the capture is analysed whole ({duration(own.working_ns)})" if own.working_ns else ""
        return f"no steps{whole}" + ("" if trace.format == "log" else "; name a range with --step REGEX")
    text = plural(own.count, "step") + (f" ({own.idle:,} idle)" if own.idle else "")
    text += f", median {duration(own.median_ns)}" if own.median_ns is not None else ""
    text += f", in process {own.pid}" if len(trace.processes) > 1 else ""
    if own.inferred:
        return f"{text}, inferred from {shorten(own.marker or '', 50)}; override with --step REGEX"
    return text + (f", marked by {shorten(own.marker, 40)}" if own.marker else "")


def shares(own: StepSummary) -> dict[str, float]:
    """The parts that took any time."""
    return {part: own.breakdown_ns[part] / own.working_ns for part in PARTS if own.breakdown_ns[part]}


def unknown_parts(own: StepSummary | RunSummary) -> str:
    return f"{' and '.join(own.unknown)} unknown, within other" if own.unknown else ""


def spread(one: Spread) -> str:
    text = (
        f"{one.role + ': ' if one.role else ''}median {duration(one.median_ns)} over {plural(one.traces, 'trace')}, "
        f"from {duration(one.fastest_ns)} to {duration(one.slowest_ns)}"
    )
    outliers = listing((f"{label} ({duration(time)})" for label, time in one.outliers), 3)
    return text + (f"; outliers: {outliers}" if outliers else "")


def kernel_rows(trace: TraceSummary) -> list[tuple[str, str, str, str]]:
    return [
        (percent(top.total_ns / (trace.kernel_time_ns or 1)), duration(top.total_ns), f"{top.count:,}x", top.name)
        for top in trace.top_kernels
    ]


def comparison_headline(report: ComparisonReport) -> str:
    if report.speedup is None:
        return f"{report.verdict}: no speed-up can be given"
    interval = " (95% interval {:.3f} to {:.3f})".format(*report.interval) if report.interval else ""
    return f"{report.verdict}: speed-up {report.speedup:.3f}x{interval}"


def comparison_notes(report: ComparisonReport) -> list[str]:
    def basis(run: RunSummary) -> str:
        return plural(run.steps, "steady step") + (
            f" ({run.warmup_steps} warm-up left out)" if run.warmup_steps else ""
        )

    return [
        (f"{basis(report.before)} before, {basis(report.after)} after. " if report.speedup else "") + report.reason,
        *(f"Fixed: {title(finding)}. {finding.message}" for finding in report.findings_fixed),
        *(f"New: {title(finding)}. {finding.message}" for finding in report.findings_new),
        *(f"Warning: {warning}" for warning in report.warnings),
    ]


COMPARISON_HEADER = ("metric", "before", "after", "ratio", "change")


def comparison_rows(report: ComparisonReport, kernels: int = 8) -> list[tuple[str, ...]]:
    """Per step. The ratio is before over after, so more than 1 is better."""

    def row(label: str, before: int | None, after: int | None) -> tuple[str, ...]:
        ratio = f"{before / after:.3f}x" if before and after else "-"
        change = "-" if before is None or after is None else ("+" if after > before else "") + duration(after - before)
        return label, duration(before), duration(after), ratio, change

    if report.speedup is None:
        return []
    runs = (report.before, report.after)
    rows = [row("median step", report.before.median_ns, report.after.median_ns)]
    for part in PARTS:
        values = [None if part in run.unknown else run.breakdown_ns[part] for run in runs]
        if part == "other" and any(run.unknown for run in runs):
            values = [values[0], (values[0] or 0) + report.breakdown_delta_ns[part]]
        if values != [0, 0]:
            rows.append(row(part_name(part), *values))
    return rows + [row(f"{k.change}: {k.name}", k.before_ns, k.after_ns) for k in report.kernels[:kernels]]

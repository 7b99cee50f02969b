"""`inspect` and `check` in a terminal: the verdict first, on one screen."""

from collections import defaultdict

from traceql.analysis.jobs.overview import Shared, is_one_run, label_of, name_of, spreads
from traceql.reports import phrases
from traceql.reports.terminal import STYLES, Screen
from traceql.model.summary import PARTS, Failure, Report, StepSummary, TraceSummary
from traceql.model.wording import duration, percent, plural, shorten

# Each part has its own texture, so that the bar reads without colour.
_GLYPHS = dict(zip(PARTS, "█▓▚▒▄░", strict=True))
_ASCII_GLYPHS = dict(zip(PARTS, "#=~%+.", strict=True))
_IN_FULL = 3
_SEPARATE_FILES = 3
_LISTED = 10


def inspection_text(screen: Screen, report: Report) -> None:
    traces = report.traces
    if len(traces) > _SEPARATE_FILES or is_one_run(traces):
        _overview(screen, report)
        return
    for index, trace in enumerate(traces):
        if index:
            screen.line()
        _one_trace(screen, Report(traces=[trace], findings=report.findings if len(traces) == 1 else []))
    if len(traces) > 1:
        _findings(screen, [Shared(finding, None) for finding in report.findings])


def _verdict(screen: Screen, subject: str, report: Report) -> None:
    level, words = phrases.verdict(report)
    room = max(20, screen.width - len(words) - 2)
    screen.line(
        (subject if len(subject) <= room else "..." + subject[3 - room :], "bold"), ": ", (words, STYLES[level])
    )


def _findings(screen: Screen, findings: list[Shared]) -> None:
    for index, shared in enumerate(findings[:_LISTED]):
        severity = shared.finding.severity
        if index <= _IN_FULL:
            screen.line()
        screen.paragraph(phrases.heading(shared), f"{severity}: ", STYLES[severity], indent=2)
        if index < _IN_FULL:
            screen.paragraph(phrases.body(shared), "  ")
            repeated = index and shared.finding.fix == findings[index - 1].finding.fix
            screen.paragraph("As above." if repeated else shared.finding.fix, "  Fix: ", "bold", indent=2)
    if len(findings) > _IN_FULL:
        screen.line(f"--markdown and --json give all {len(findings):,} findings in full.")


def _one_trace(screen: Screen, report: Report) -> None:
    trace = report.traces[0]
    _verdict(screen, trace.path, report)
    _findings(screen, phrases.findings_of(report))
    screen.line()
    screen.field("Captured", phrases.source(trace))
    screen.field("", phrases.contents(trace))
    screen.field("Steps", phrases.steps(trace))
    _bar(screen, trace.steps)
    for index, (share, total, count, name) in enumerate(phrases.kernel_rows(trace)[: 3 if trace.findings else 5]):
        numbers = f"{share:>4} {total:>9} {count:>8}  "
        screen.field_line("" if index else "Kernels", numbers, shorten(name, screen.field_width - len(numbers)))


def _bar(screen: Screen, steps: StepSummary) -> None:
    if not (shares := phrases.shares(steps)):
        return
    glyphs = _GLYPHS if screen.has_unicode else _ASCII_GLYPHS
    bar, filled = [], 0.0
    for part, share in shares.items():
        cells = round((filled + share) * screen.field_width) - round(filled * screen.field_width)
        bar.append((glyphs[part] * cells, phrases.COLOURS[part]))
        filled += share
    screen.field_line("", *bar)
    legend: list[str | tuple[str, str]] = []
    used = 0
    for part, share in shares.items():
        if share < 0.005:
            continue
        words = f" {phrases.part_name(part)} {percent(share)}"
        if used + len(words) + 3 > screen.field_width:
            screen.field_line("", *legend)
            legend, used = [], 0
        legend += ["  " if legend else "", (glyphs[part], phrases.COLOURS[part]), words]
        used += len(words) + 3
    screen.field_line("", *legend)
    if steps.unknown:
        screen.field("", phrases.unknown_parts(steps))


def _overview(screen: Screen, report: Report) -> None:
    traces = report.traces
    _verdict(screen, plural(len(traces), "trace"), report)
    _findings(screen, phrases.findings_of(report))
    screen.line()
    if is_one_run(traces):
        kernels = sum(trace.counts["kernels"] for trace in traces)
        frameworks = dict.fromkeys(name for trace in traces for name in trace.frameworks)
        screen.field("Captured", ", ".join([label_of(traces, traces), plural(kernels, "kernel"), *frameworks]))
        for index, spread in enumerate(spreads(traces)):
            screen.field("" if index else "Steps", phrases.spread(spread))
            _bar(screen, spread.steps)
        return
    rows = [_row(trace) for trace in sorted(traces, key=lambda trace: not trace.findings)[:_LISTED]]
    screen.table(("trace", "kernels", "steps", "median", "findings"), rows, left=(0, 4))
    if len(traces) > _LISTED:
        screen.line(f"and {len(traces) - _LISTED:,} more; --markdown and --json list them all.")


def _row(trace: TraceSummary) -> tuple[str, ...]:
    kernels = "unknown" if trace.format == "log" else f"{trace.counts['kernels']:,}"
    median = "-" if trace.steps.median_ns is None else duration(trace.steps.median_ns)
    rules = ", ".join(dict.fromkeys(finding.rule for finding in trace.findings))
    return name_of(trace), kernels, f"{trace.steps.count:,}", median, rules


def check_text(screen: Screen, report: Report) -> None:
    alike: defaultdict[tuple[str, str], list[Failure]] = defaultdict(list)
    for failure in report.failures:
        alike[failure.check, failure.fix].append(failure)
    failed = {failure.path for failure in report.failures}
    total = plural(len(report.traces), "trace")
    if report.passed:
        screen.line(("PASS", STYLES["ok"]), f": {total}")
    else:
        reasons = [f"{len(failed - {None}):,} of {total} failed"] if report.traces else []
        reasons += ["the job as a whole failed"] if None in failed else []
        reasons += [plural(len(report.errors), "unreadable path")] if report.errors else []
        screen.line(("FAIL", STYLES["error"]), f": {', '.join(reasons)}")
    for (check, fix), failures in alike.items():
        screen.line()
        paths = list(dict.fromkeys(failure.path or "job" for failure in failures))
        for path in paths[:5]:
            screen.line((check, STYLES["error"]), f": {path}")
        if others := set(paths[5:]):
            owners = [trace for trace in report.traces if trace.path in others]
            screen.paragraph(f"and {len(owners):,} more: {label_of(owners, report.traces)}")
        for message in dict.fromkeys(f.message for f in failures if f.path == failures[0].path):
            screen.paragraph(message, "  ")
        screen.paragraph(fix, "  Fix: ", "bold", indent=2)
    if quick := sum(trace.quick for trace in report.traces):
        screen.paragraph(f"--quick stopped at the first kernel of {plural(quick, 'trace')} and did not read the rest.")
    failing = {check for check, _ in alike}
    for shared in phrases.findings_of(report)[:_LISTED]:
        if shared.finding.rule not in failing:
            severity = shared.finding.severity
            screen.paragraph(phrases.heading(shared), f"{severity}: ", STYLES[severity], indent=2)

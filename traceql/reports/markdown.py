"""Markdown for an issue, a pull request or a CI job's summary."""

import re
from collections.abc import Iterable, Sequence

from traceql.analysis.jobs.overview import is_one_run, spreads
from traceql.reports import phrases
from traceql.model.summary import ComparisonReport, Report, TraceSummary
from traceql.model.wording import duration, percent, plural, printable

# An underscore inside a word is plain. A joiner after @, # or www keeps GitHub from making a mention or a link.
_SPECIAL = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
_LINK = re.compile(r"@(?=\w)|(?<!\w)#(?=\d)|:(?=//)|www(?=\.)")
_MOST_FAILURES = 50


def escape(text: str) -> str:
    text = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _LINK.sub(r"\g<0>&#8288;", _SPECIAL.sub(r"\\\g<0>", text))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([escape(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _document(blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def _findings(report: Report) -> list[str]:
    blocks = [f"**unreadable: {escape(error.path)}**\\\n{escape(error.message)}" for error in report.errors]
    return blocks + [
        f"**{shared.finding.severity}: {escape(phrases.heading(shared))}**\\\n{escape(phrases.body(shared))}\\\n"
        f"*Fix:* {escape(shared.finding.fix)}"
        for shared in phrases.findings_of(report)
    ]


def inspection_markdown(report: Report) -> str:
    traces = report.traces
    subject = escape(traces[0].path) if len(traces) == 1 else plural(len(traces), "trace")
    blocks = [f"### {subject}: {phrases.verdict(report)[1]}", *_findings(report)]
    if len(traces) == 1:
        blocks += _details(traces[0])
    elif is_one_run(traces):
        blocks += [f"Steps: {escape(phrases.spread(spread))}." for spread in spreads(traces)]
    elif traces:
        rows = ((trace.path, phrases.contents(trace), phrases.steps(trace)) for trace in traces)
        blocks.append(_table(("trace", "captured", "steps"), rows))
    return _document(blocks)


def _details(trace: TraceSummary) -> list[str]:
    steps = trace.steps
    parts = [
        (phrases.part_name(part), duration(steps.breakdown_ns[part] / max(steps.working, 1)), percent(share))
        for part, share in phrases.shares(steps).items()
    ] + [(part, "unknown", "") for part in steps.unknown]
    return [
        f"- Captured: {escape(phrases.source(trace))}; {escape(phrases.contents(trace))}\n"
        f"- Steps: {escape(phrases.steps(trace))}",
        _table(("part", "per step" if steps.count else "time", "share"), parts) if parts else "",
        _table(("share", "time", "runs", "kernel"), phrases.kernel_rows(trace)) if trace.top_kernels else "",
    ]


def check_markdown(report: Report) -> str:
    rows = [(one.path or "job", one.check, one.message, one.fix) for one in report.failures[:_MOST_FAILURES]]
    return _document(
        [
            f"### traceql check {'passed' if report.passed else 'failed'}: {plural(len(report.traces), 'trace')}",
            _table(("trace", "check", "cause", "fix"), rows) if rows else "",
            f"And {len(report.failures) - len(rows):,} more." if len(report.failures) > len(rows) else "",
            *_findings(report),
        ]
    )


def comparison_markdown(report: ComparisonReport) -> str:
    rows = phrases.comparison_rows(report)
    return _document(
        [
            f"**{phrases.comparison_headline(report)}**",
            _table(phrases.COMPARISON_HEADER, rows) if rows else "",
            "\n".join(f"- {escape(note)}" for note in phrases.comparison_notes(report)),
        ]
    )

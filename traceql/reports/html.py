"""HTML fragments without scripts, for Jupyter and as the text of a page."""

import html
from collections.abc import Iterable, Sequence

from traceql.analysis.jobs.overview import is_one_run, label_of, spreads
from traceql.reports import phrases
from traceql.model.summary import ComparisonReport, Report, StepSummary, TraceSummary
from traceql.model.wording import percent, plural, printable

_LEVELS = {"error": "#C62828", "warning": "#B36B00", "note": "#0072B2", "ok": "#00805D"}
_CELL = "text-align:left;padding:2px 16px 2px 0;overflow-wrap:anywhere"
_LISTED = 200


def escape(text: str) -> str:
    return html.escape(printable(text))


def _wrapped(*parts: str) -> str:
    """The classes keep Jupyter's MathJax away from dollar signs in names."""
    return f'<div class="traceql tex2jax_ignore mathjax_ignore" style="max-width:1100px">{"".join(parts)}</div>'


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="{_CELL}">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    head = line("th", header) if header else ""
    return f'<table style="margin:10px 0">{head}{"".join(line("td", row) for row in rows)}</table>'


def _headline(subject: str, level: str, words: str) -> str:
    verdict = f'<span style="color:{_LEVELS[level]}">{escape(words)}</span>'
    return f'<h2 style="overflow-wrap:anywhere">{escape(subject)}{verdict}</h2>'


def _card(severity: str, heading: str, *paragraphs: str) -> str:
    colour = _LEVELS[severity]
    return (
        f'<div style="border-left:4px solid {colour};padding:2px 12px;margin:12px 0;overflow-wrap:anywhere">'
        f'<b><span style="color:{colour}">{severity}:</span> {escape(heading)}</b>'
        + "".join(f'<div style="margin-top:4px">{escape(text)}</div>' for text in paragraphs)
        + "</div>"
    )


def _bar(steps: StepSummary) -> str:
    shares = phrases.shares(steps).items()
    cells = "".join(
        f'<div style="width:{share:.3%};background:{phrases.COLOURS[part]}"></div>' for part, share in shares
    )
    legend = "".join(
        f'<span style="margin-right:14px"><span style="color:{phrases.COLOURS[part]}">&#9632;</span> '
        f"{phrases.part_name(part)} {percent(share)}</span>"
        for part, share in shares
    )
    return (
        f'<div style="display:flex;height:20px">{cells}</div><div>{legend}{phrases.unknown_parts(steps)}</div>'
        if cells
        else ""
    )


def _facts(trace: TraceSummary) -> str:
    rows = (("Captured", f"{phrases.source(trace)}; {phrases.contents(trace)}"), ("Steps", phrases.steps(trace)))
    return "".join(f"<div><b>{label}:</b> {escape(text)}</div>" for label, text in rows)


def trace_fragment(trace: TraceSummary) -> str:
    frames = ((name, f"{count:,}") for name, count in trace.counts.items() if count)
    return _wrapped(f"<b>{escape(trace.path)}</b>", _facts(trace), table(("frame", "rows"), frames))


def inspection_fragment(report: Report) -> str:
    traces = report.traces
    subject = traces[0].path if len(traces) == 1 else plural(len(traces), "trace")
    parts = [_headline(f"{subject}: ", *phrases.verdict(report))]
    parts += [_card("error", f"{error.path} is unreadable", error.message) for error in report.errors[:_LISTED]]
    parts += [
        _card(shared.finding.severity, phrases.heading(shared), phrases.body(shared), f"Fix: {shared.finding.fix}")
        for shared in phrases.findings_of(report)
    ]
    if len(traces) == 1:
        kernels = phrases.kernel_rows(traces[0])
        parts += [
            _facts(traces[0]),
            _bar(traces[0].steps),
            table(("share", "time", "runs", "kernel"), kernels) if kernels else "",
        ]
    elif is_one_run(traces):
        parts.append(f"<div><b>Captured:</b> {escape(label_of(traces, traces))}</div>")
        parts += [f"<div><b>Steps:</b> {escape(phrases.spread(one))}</div>{_bar(one.steps)}" for one in spreads(traces)]
    else:
        rows = ((trace.path, phrases.contents(trace), phrases.steps(trace)) for trace in traces[:_LISTED])
        parts.append(table(("trace", "captured", "steps"), rows))
    return _wrapped(*parts)


def comparison_fragment(report: ComparisonReport) -> str:
    rows = phrases.comparison_rows(report, kernels=20)
    return _wrapped(
        _headline("", phrases.VERDICT_LEVELS[report.verdict], phrases.comparison_headline(report)),
        f"<div>{escape(report.before.path)} &rarr; {escape(report.after.path)}</div>",
        table(phrases.COMPARISON_HEADER, rows) if rows else "",
        *(f"<p>{escape(note)}</p>" for note in phrases.comparison_notes(report)),
    )

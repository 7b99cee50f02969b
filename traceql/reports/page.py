"""One HTML file that needs no network: the verdict first, then the evidence."""

from collections.abc import Callable, Sequence
from string import Template

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from traceql.analysis import tables
from traceql.analysis.jobs.overview import noteworthy
from traceql.analysis.trace import Analysis
from traceql.reports import figures, html
from traceql.model.summary import ComparisonReport, Digest, Report, TraceSummary
from traceql.model.wording import duration, percent, shorten, size

_PAGE = Template("""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:">
<link rel="icon" href="data:,"><title>$title</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 1100px; margin: 24px auto; padding: 0 16px }
table { border-collapse: collapse } th { border-bottom: 1px solid #bbb } h3 { margin: 28px 0 0 }
</style></head><body>
$body
<script>$plotly</script>
<script>
for (const source of document.querySelectorAll("script.figure")) {
  const { data, layout } = JSON.parse(source.textContent);
  Plotly.newPlot(source.previousElementSibling, data, layout, { responsive: true, displaylogo: false });
}
</script></body></html>
""")
_EVIDENCE = {
    "Longest GPU gaps": (tables.gaps, ("duration_ns", "step", "range", "operator", "api_call")),
    "Kernel classes": (tables.kernels_by_class, ("kernel_class", "count", "total_ns", "share")),
    "Collectives": (
        tables.collectives,
        ("collective", "group", "count", "bytes", "total_ns", "bus_gb_per_s", "waiting_ns"),
    ),
}


def _page(title: str, parts: Sequence[str]) -> str:
    return _PAGE.substitute(title=html.escape(title), body="\n".join(parts), plotly=get_plotlyjs())


def _plots(*drawn: go.Figure) -> list[str]:
    sources = (figure.to_json().replace("<", "\\u003c") for figure in drawn if figure.data)
    return [
        f'<div class="plot"></div><script class="figure" type="application/json">{text}</script>' for text in sources
    ]


def _cell(column: str, value: object) -> str:
    if not isinstance(value, int | float):
        return "" if value is None else shorten(str(value), 70)
    if column.endswith("_ns"):
        return duration(value)
    return percent(value) if column == "share" else size(value) if column == "bytes" else f"{round(value, 1):,}"


def _evidence(analysis: Analysis, trace: TraceSummary) -> list[str]:
    plots = (
        figures.breakdown,
        figures.step_time,
        figures.top_kernels,
        figures.utilization,
        figures.copy_bandwidth,
        figures.memory,
    )
    parts = _plots(figures.timeline(analysis, trace.findings), *(plot(analysis) for plot in plots))
    for title, (table, columns) in _EVIDENCE.items() if trace.counts["kernels"] else ():
        if rows := table(analysis).select(columns).head(10).rows():
            header = [column.removesuffix("_ns").replace("_", " ") for column in columns]
            parts += [f"<h3>{title}</h3>", html.table(header, (list(map(_cell, columns, row)) for row in rows))]
    return parts


def inspection_page(report: Report, digests: list[Digest], load: Callable[[int], Analysis]) -> str:
    """With many traces, the evidence is that of the few most telling."""
    parts = [html.inspection_fragment(report)]
    if sum(bool(detail.step_ns) for digest in digests for detail in digest.details) > 1:
        parts += _plots(figures.ranks(digests))
        if any(trace.steps.breakdown_ns["communication"] for trace in report.traces):
            parts += _plots(figures.ranks(digests, without_communication=True))
    for index in noteworthy(report):
        trace = report.traces[index]
        if len(report.traces) > 1:
            parts += ["<hr>", html.inspection_fragment(Report(traces=[trace]))]
        parts += _evidence(load(index), trace)
    return _page("traceql report", parts)


def comparison_page(report: ComparisonReport) -> str:
    return _page("traceql comparison", [html.comparison_fragment(report), *_plots(figures.comparison(report))])

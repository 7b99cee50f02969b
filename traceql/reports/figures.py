"""Plotly figures. Values go in as lists, so NumPy is not needed."""

import html
from typing import Any

import plotly.graph_objects as go
import polars as pl

from traceql.analysis import series, tables
from traceql.analysis.digest import kernel_totals
from traceql.analysis.jobs.overview import label_of
from traceql.analysis.trace import Analysis
from traceql.model.summary import PARTS, ComparisonReport, Digest, Finding
from traceql.model.wording import shorten
from traceql.reports.phrases import COLOURS, part_name

_SKY = "#56B4E9"
_STATES = {
    "working": (COLOURS["compute"], "circle"),
    "idle": (COLOURS["other"], "x"),
    "warmup": (_SKY, "triangle-up"),
    "outlier": (COLOURS["offload"], "diamond"),
    "lost": ("#000000", "square-open"),
}
_LINES = (
    COLOURS["communication"],
    COLOURS["data"],
    COLOURS["compute"],
    COLOURS["weight_sync"],
    _SKY,
    COLOURS["offload"],
)


def _text(name: object, width: int = 60) -> str:
    """Plotly reads tags in labels, and TeX between dollar signs."""
    return html.escape(shorten(str(name), width), quote=False).replace("$", "&#36;")


def _unit(largest_ns: Any) -> tuple[str, float]:
    return next(
        ((unit, scale) for unit, scale in (("s", 1e9), ("ms", 1e6)) if (largest_ns or 0) >= 2 * scale), ("us", 1e3)
    )


def _scaled(values: pl.Series, scale: float) -> list[float]:
    return (values / scale).round(6).to_list()


def _figure(
    title: str, x: str, y: str, traces: list[Any], *, empty: str, height: int = 360, **layout: Any
) -> go.Figure:
    figure = go.Figure(traces)
    figure.update_layout(
        template="simple_white", title=title, height=height, margin={"t": 56, "b": 48, "l": 60, "r": 20}
    )
    figure.update_layout(xaxis={"title": x, "automargin": True}, yaxis={"title": y, "automargin": True})
    figure.update_layout(**layout)
    if not traces:
        figure.add_annotation(text=empty, showarrow=False, xref="paper", yref="paper", x=0.5, y=0.5)
    return figure


def _step_axis(count: int) -> dict[str, Any]:
    return {"dtick": 1} if count <= 20 else {}


def timeline(analysis: Analysis, findings: list[Finding]) -> go.Figure:
    bars, (unit, scale) = series.timeline_bars(analysis), _unit(analysis.span[1] - analysis.span[0])
    lanes = bars["lane"].unique(maintain_order=True).to_list()
    traces = [
        go.Bar(
            name=part_name(part),
            orientation="h",
            y=rows["lane"].replace_strict(lanes, range(len(lanes))).to_list(),
            base=_scaled(rows["start_ns"], scale),
            x=_scaled(rows["end_ns"] - rows["start_ns"], scale),
            text=[_text(name, 48) for name in rows["name"]],
            textposition="inside" if rows.height <= 300 else "none",
            insidetextanchor="middle",
            textangle=0,
            width=0.8,
            marker={"color": colour, "line": {"width": 0.5, "color": "white" if part == "range" else colour}},
            hovertemplate=f"%{{text}}<br>from %{{base}} {unit}<extra></extra>",
        )
        for part, colour in {"range": _SKY, **COLOURS}.items()
        if (rows := bars.filter(pl.col("part") == part)).height
    ]
    figure = _figure(
        "Timeline",
        f"time ({unit})",
        "",
        traces,
        empty="No timed events",
        height=170 + 28 * max(len(lanes), 3),
        barmode="overlay",
        uniformtext={"minsize": 9, "mode": "hide"},
        yaxis={"tickvals": list(range(len(lanes))), "ticktext": lanes, "autorange": "reversed"},
    )
    labelled: list[str] = []
    for rule, start, end in series.finding_spans(analysis, findings):
        shade = {"fillcolor": "#F0E442", "opacity": 0.25, "line_width": 0, "layer": "below"}
        figure.add_shape(type="rect", yref="paper", x0=start / scale, x1=end / scale, y0=0, y1=1, name=rule, **shade)
        if rule not in labelled:
            place = {"x": start / scale, "y": 1, "yref": "paper", "xanchor": "left", "yanchor": "bottom"}
            figure.add_annotation(text=rule, showarrow=False, yshift=13 * len(labelled), **place)
            labelled.append(rule)
    return figure


def breakdown(analysis: Analysis) -> go.Figure:
    steps = series.step_parts(analysis.main)
    unit, scale = _unit(analysis.main.working["duration_ns"].max())
    traces = [
        go.Bar(
            name=part_name(part),
            x=steps["step"].to_list(),
            y=_scaled(column, scale),
            marker={"color": COLOURS[part], "line_width": 0},
        )
        for part in PARTS
        if (column := steps[f"{part}_ns"]).sum()
    ]
    x = "step" if analysis.main.has_steps else "whole capture"
    layout: dict[str, Any] = {"barmode": "stack", "showlegend": True, "xaxis": _step_axis(analysis.main.windows.height)}
    return _figure("Where each working step goes", x, f"time ({unit})", traces, empty="No working steps", **layout)


def step_time(analysis: Analysis) -> go.Figure:
    steps = series.step_times(analysis.main)
    unit, scale = _unit(steps["duration_ns"].max())
    traces = [
        go.Scatter(
            name=state,
            x=rows["step"].to_list(),
            y=_scaled(rows["duration_ns"], scale),
            mode="markers",
            marker={"color": colour, "symbol": symbol, "size": 8},
        )
        for state, (colour, symbol) in _STATES.items()
        if (rows := steps.filter(pl.col("state") == state)).height
    ]
    layout: dict[str, Any] = {"showlegend": True, "yaxis": {"rangemode": "tozero"}, "xaxis": _step_axis(steps.height)}
    return _figure("Step time", "step", f"time ({unit})", traces, empty="No steps", **layout)


def top_kernels(analysis: Analysis, count: int = 15) -> go.Figure:
    kernels = analysis.frames["kernels"]
    tops = kernel_totals(kernels)[:count]
    collectives = {total.name for total in kernel_totals(kernels.drop_nulls("collective"))}
    unit, scale = _unit(tops[0].total_ns if tops else 0)
    bars = go.Bar(
        orientation="h",
        x=[top.total_ns / scale for top in tops],
        hovertext=[f"{top.count:,} runs" for top in tops],
        marker_color=[COLOURS["communication" if top.name in collectives else "compute"] for top in tops],
    )
    axis = {"tickvals": list(range(len(tops))), "ticktext": [_text(top.name) for top in tops], "autorange": "reversed"}
    height = 150 + 22 * max(len(tops), 3)
    return _figure(
        "Top kernels", f"total time ({unit})", "", [bars] if tops else [], empty="No kernels", height=height, yaxis=axis
    )


def _line(index: int, name: str, x: list[float], y: list[float], dash: str = "solid") -> go.Scatter:
    return go.Scatter(
        name=name, x=x, y=y, mode="lines", line={"shape": "hv", "color": _LINES[index % len(_LINES)], "dash": dash}
    )


def utilization(analysis: Analysis) -> go.Figure:
    unit, scale = _unit(analysis.span[1] - analysis.span[0])
    traces = [
        _line(index, f"GPU {device}", _scaled(bins["start_ns"], scale), _scaled(bins["busy"], 0.01))
        for index, (device, bins) in enumerate(series.utilization(analysis).items())
    ]
    return _figure(
        "GPU utilisation", f"time ({unit})", "busy (%)", traces, empty="No GPU records", yaxis={"range": [0, 103]}
    )


def copy_bandwidth(analysis: Analysis) -> go.Figure:
    rows = tables.bandwidth(analysis).drop_nulls("gb_per_s").rows(named=True)
    memory = {True: " pinned", False: " pageable", None: ""}
    parts = {"d2d": "compute", "p2p": "communication", "h2d": "offload", "d2h": "offload"}
    bars = go.Bar(
        x=[f"{row['direction']}{memory[row['pinned']]}" for row in rows],
        y=[row["gb_per_s"] for row in rows],
        hovertext=[f"{row['count']:,} copies, {row['bytes']:,} bytes" for row in rows],
        marker_color=[COLOURS[parts.get(row["direction"], "other")] for row in rows],
    )
    return _figure(
        "Copy bandwidth", "direction", "bandwidth (GB/s)", [bars] if rows else [], empty="No copies with a size"
    )


def memory(analysis: Analysis) -> go.Figure:
    unit, scale = _unit(analysis.span[1] - analysis.span[0])
    curves = series.memory_curves(analysis).partition_by("pid", "device", as_dict=True)
    traces = [
        _line(
            index,
            f"{'host' if device is None else f'GPU {device}'} {kind}",
            _scaled(rows["time_ns"], scale),
            _scaled(column, 1e6),
            dash,
        )
        for index, ((_, device), rows) in enumerate(curves.items())
        for kind, dash in (("allocated", "solid"), ("reserved", "dot"))
        if (column := rows[f"{kind}_bytes"]).sum()
    ]
    empty = "No allocator samples: record with profile_memory=True"
    return _figure("Memory", f"time ({unit})", "memory (MB)", traces, empty=empty, showlegend=True)


def ranks(digests: list[Digest], *, without_communication: bool = False) -> go.Figure:
    traces = [digest.summary for digest in digests]
    rows = [
        (
            label_of([digest.summary], traces) + (f" pid {process.pid}" if len(digest.details) > 1 else ""),
            detail.own_ns if without_communication else detail.step_ns,
        )
        for digest in sorted(digests, key=lambda digest: (digest.summary.role or "", digest.summary.rank or 0))
        for process, detail in zip(digest.summary.processes, digest.details, strict=True)
        if detail.step_ns
    ]
    unit, scale = _unit(max((time or 0 for _, times in rows for time in times), default=0))
    width = max((len(times) for _, times in rows), default=0)
    heat = go.Heatmap(
        z=[[time and round(time / scale, 3) for time in times] + [None] * (width - len(times)) for _, times in rows],
        colorscale="Cividis",
        colorbar={"title": f"time ({unit})"},
        hoverongaps=False,
    )
    ticks = list(range(0, len(rows), len(rows) // 24 + 1))
    axis = {"tickvals": ticks, "ticktext": [_text(rows[tick][0]) for tick in ticks], "autorange": "reversed"}
    title = f"Step time {'without communication ' if without_communication else ''}by rank (blank: idle)"
    height = min(700, 200 + 20 * len(rows))
    return _figure(
        title, "step", "", [heat] if rows else [], empty="No steps", height=height, yaxis=axis, xaxis=_step_axis(width)
    )


def comparison(report: ComparisonReport) -> go.Figure:
    runs = (report.before, report.after)
    unit, scale = _unit(max(run.median_ns or 0 for run in runs))
    traces = [
        go.Bar(name=part_name(part), orientation="h", y=["before", "after"], x=times, marker_color=COLOURS[part])
        for part in PARTS
        if any(times := [run.breakdown_ns[part] / scale for run in runs])
    ]
    layout: dict[str, Any] = {"barmode": "stack", "showlegend": True, "yaxis": {"autorange": "reversed"}}
    return _figure("The mean steady step", f"time ({unit})", "", traces, empty="No steps", height=280, **layout)

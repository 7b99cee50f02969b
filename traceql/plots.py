"""Plotly figures. Each takes a `Trace`, an `Inspection` or a path, and stays small however large the trace."""

from plotly.graph_objects import Figure

from traceql.analysis.trace import Analysis
from traceql.api.comparison import Comparison
from traceql.api.inspection import Inspection, Sources, inspect
from traceql.api.trace import Trace, analysis_of
from traceql.detectors import trace_findings
from traceql.reports import figures
from traceql.running.paths import PathLike

__all__ = [
    "breakdown",
    "comparison",
    "copy_bandwidth",
    "memory",
    "ranks",
    "step_time",
    "timeline",
    "top_kernels",
    "utilization",
]

_Source = Trace | Inspection | PathLike


def _analysis(source: _Source) -> Analysis:
    return source._only if isinstance(source, Inspection) else analysis_of(source, None)


def timeline(source: _Source) -> Figure:
    """Host ranges over GPU streams, with the steps that findings concern shaded."""
    analysis = _analysis(source)
    return figures.timeline(analysis, trace_findings(analysis))


def breakdown(source: _Source) -> Figure:
    """The parts of each working step."""
    return figures.breakdown(_analysis(source))


def step_time(source: _Source) -> Figure:
    """Each step's time, with idle, warm-up and outlier steps marked."""
    return figures.step_time(_analysis(source))


def top_kernels(source: _Source, count: int = 15) -> Figure:
    """The kernels that took the most time."""
    return figures.top_kernels(_analysis(source), count)


def utilization(source: _Source) -> Figure:
    """The share of time for which each GPU had a record."""
    return figures.utilization(_analysis(source))


def copy_bandwidth(source: _Source) -> Figure:
    """GB/s by direction, for pinned and pageable memory."""
    return figures.copy_bandwidth(_analysis(source))


def memory(source: _Source) -> Figure:
    """Allocated and reserved memory over time."""
    return figures.memory(_analysis(source))


def ranks(source: Sources | Inspection, *, without_communication: bool = False) -> Figure:
    """A job's first 200 steps, rank by step. Collectives even out step times; without them a straggler stands out."""
    job = source if isinstance(source, Inspection) else inspect(source)
    return figures.ranks(job._digests, without_communication=without_communication)


def comparison(result: Comparison) -> Figure:
    """The mean step before and after, by part."""
    return figures.comparison(result._report)

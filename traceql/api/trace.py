"""The public `Trace`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from traceql.running.loading import load_analysis
from traceql.running.paths import PathLike, one_trace
from traceql.model.errors import UsageError
from traceql.model.settings import Settings, check_pattern, load_settings
from traceql.model.summary import Format

if TYPE_CHECKING:
    import polars as pl

    from traceql.analysis.trace import Analysis


class _Frame:
    """A frame that is widened to its public form when first asked for."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, trace: "Trace", owner: type) -> "pl.DataFrame":
        if trace is None:
            return self
        frame = trace.__dict__[self._name] = trace._analysis.public_frame(self._name)
        return frame


class Trace:
    """One capture as Polars frames, with the same columns whatever its format. `traceql.load` makes one."""

    kernels = _Frame()
    copies = _Frame()
    memsets = _Frame()
    graphs = _Frame()
    api_calls = _Frame()
    ranges = _Frame()
    ops = _Frame()
    memory = _Frame()
    timers = _Frame()

    def __init__(self, analysis: "Analysis") -> None:
        self._analysis = analysis

    @property
    def path(self) -> str:
        return self._analysis.recording.path

    @property
    def format(self) -> Format:
        return self._analysis.meta.format

    @property
    def origin_ns(self) -> int | None:
        """The Unix time that `start_ns` and `end_ns` count from, if the file tells."""
        return self._analysis.meta.origin_ns

    @property
    def rank(self) -> int | None:
        return self._analysis.meta.rank

    @property
    def complete(self) -> bool:
        """False if `incomplete-capture` fires."""
        from traceql.detectors.incomplete_capture import is_complete

        return is_complete(self._analysis)

    def slice(
        self,
        *,
        steps: int | Iterable[int] | None = None,
        start_ns: int | None = None,
        end_ns: int | None = None,
        range: str | None = None,
    ) -> "Trace":
        """Part of the trace: consecutive `steps` (positions from 0), a time span, or the ranges that match."""
        from traceql.analysis import slicing
        from traceql.analysis.trace import Analysis

        if (steps is not None) + (start_ns is not None or end_ns is not None) + (range is not None) != 1:
            raise UsageError("A slice goes by one of steps, time or range; give exactly one.")
        if steps is not None:
            recording = slicing.by_steps(self._analysis, [steps] if isinstance(steps, int) else steps)
        elif range is not None:
            check_pattern(range)
            recording = slicing.by_range(self._analysis, range)
        else:
            recording = slicing.by_time(self._analysis, start_ns, end_ns)
        return Trace(Analysis(recording, self._analysis.settings))

    def __repr__(self) -> str:
        counts = ", ".join(
            f"{name}={frame.height}" for name, frame in self._analysis.recording.frames.items() if frame.height
        )
        return f"Trace({self.path!r}, format={self.format!r}{', ' if counts else ''}{counts})"

    def _repr_html_(self) -> str:
        from traceql.analysis.digest import digest
        from traceql.reports.html import trace_fragment

        return trace_fragment(digest(self._analysis, findings=[]).summary)


def load(path: PathLike, *, step: str | None = None, cache: bool = True) -> Trace:
    """Read a torch.profiler trace, an nsys export or report, a log, or what `traceql export` wrote.

    `step` is a regular expression for the range that opens each step. Raises `TraceError` on bad input.
    """
    return Trace(load_analysis(one_trace(path), load_settings(step=step), cache=cache))


def analysis_of(source: "Trace | PathLike", step: str | None, *, cache: bool = True) -> "Analysis":
    if not isinstance(source, Trace):
        return load(source, step=step, cache=cache)._analysis
    from traceql.analysis.trace import Analysis

    analysis = source._analysis
    settings: Settings = load_settings(step=step or analysis.settings.step)
    return analysis if settings == analysis.settings else Analysis(analysis.recording, settings)

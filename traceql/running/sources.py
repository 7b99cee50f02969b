"""The traces behind a result: held in memory, or read when a table first needs them."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from traceql.model.digest import Request
from traceql.model.errors import TraceWarning, UsageError
from traceql.readers.source import Progress
from traceql.running.assembly import unmatched_step
from traceql.running.loading import load_analysis
from traceql.running.paths import failure

if TYPE_CHECKING:
    from traceql.analysis.trace import Analysis

_KEPT_BYTES = 2 << 30  # beyond this, a large job's files are read again for each table


@dataclass
class Sources:
    traces: "list[Analysis | str]"
    request: Request
    cache: bool = True
    progress: Progress | None = None
    _held_bytes: int = 0

    def __len__(self) -> int:
        return len(self.traces)

    def __iter__(self) -> Iterator["Analysis"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> "Analysis":
        if not isinstance(trace := self.traces[index], str):
            return trace
        analysis = load_analysis(trace, self.request, cache=self.cache, progress=self.progress)
        size = sum(int(frame.estimated_size()) for frame in analysis.recording.frames.values())
        if self._held_bytes + size <= _KEPT_BYTES or len(self) == 1:
            self.traces[index], self._held_bytes = analysis, self._held_bytes + size
        return analysis

    def vetted(self) -> Iterator["Analysis"]:
        """For a result that has no findings: warns of damage, and raises at the end if `step` matched in no trace."""
        step, matched = self.request.settings.step, []
        for analysis in self:
            if analysis.meta.damage:
                warnings.warn(
                    f"{analysis.recording.path} is incomplete: {'; '.join(analysis.meta.damage)}.",
                    TraceWarning,
                    stacklevel=2,
                )
            matched += [process.has_steps for process in analysis.traced] if step else []
            yield analysis
        if step and matched and not any(matched):
            raise failure(unmatched_step(step))

    @property
    def only(self) -> "Analysis":
        if len(self) != 1:
            raise UsageError(f"This needs one trace and there are {len(self):,}; pass one of them.")
        return self[0]

"""`traceql.compare` and its result."""

from typing import Any

import msgspec

from traceql.analysis.compare import compare_runs
from traceql.analysis.trace import Analysis
from traceql.running.paths import PathLike, all_traces, failure
from traceql.api.trace import Trace, analysis_of
from traceql.detectors import trace_findings
from traceql.model.errors import UsageError
from traceql.model.summary import ComparisonReport, FileError, Finding, KernelChange, Verdict
from traceql.model.wording import valid_unicode


class Comparison:
    """Two runs over their steady working steps. Times are per step."""

    def __init__(self, report: ComparisonReport) -> None:
        self._report = report

    @property
    def speedup(self) -> float | None:
        """The median step before over the median step after; None without steps."""
        return self._report.speedup

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval of `speedup`; None with too few steps."""
        return self._report.interval

    @property
    def verdict(self) -> Verdict:
        return self._report.verdict

    @property
    def breakdown_delta_ns(self) -> dict[str, int]:
        """For each part, after minus before."""
        return self._report.breakdown_delta_ns

    @property
    def kernels(self) -> list[KernelChange]:
        """Those that grew, shrank, came or went, the largest change first."""
        return self._report.kernels

    @property
    def findings_fixed(self) -> list[Finding]:
        return self._report.findings_fixed

    @property
    def findings_new(self) -> list[Finding]:
        return self._report.findings_new

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt that the runs are comparable."""
        return self._report.warnings

    def to_dict(self) -> dict[str, Any]:
        """What `traceql compare --json` prints."""
        report: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self._report))
        return report

    def to_markdown(self) -> str:
        from traceql.reports.markdown import comparison_markdown

        return comparison_markdown(self._report)

    def to_html(self) -> str:
        """A page with a plot that works offline."""
        from traceql.reports.page import comparison_page

        return comparison_page(self._report)

    def __repr__(self) -> str:
        from traceql.reports.terminal import plain
        from traceql.reports.text_tables import comparison_text

        return plain(lambda screen: comparison_text(screen, self._report))

    def _repr_html_(self) -> str:
        from traceql.reports.html import comparison_fragment

        return comparison_fragment(self._report)


def compare(
    before: Trace | PathLike, after: Trace | PathLike, *, step: str | None = None, cache: bool = True
) -> Comparison:
    """Compare two traces or logs. A job's directory is represented by its slowest rank.

    Raises `TraceError` if a capture is empty: that is never a speed-up.
    """
    (old, old_findings), (new, new_findings) = (_side(source, step, cache) for source in (before, after))
    return Comparison(compare_runs(old, new, (old_findings, new_findings)))


def exceeds(result: Comparison, max_slowdown: float) -> bool:
    """Whether the median step grew by more than that many percent."""
    before, after = result._report.before.median_ns, result._report.after.median_ns
    if not before or not after:
        raise UsageError("A slowdown limit needs steps in both runs; mark them, or name their range with --step.")
    return not after * 100 <= before * (100 + max_slowdown)  # a limit that is not a number never passes


def _side(source: Trace | PathLike, step: str | None, cache: bool) -> tuple[Analysis, list[Finding]]:
    job_findings: list[Finding] = []
    if not isinstance(source, Trace) and len(paths := all_traces([source])) > 1:
        from traceql.api.inspection import inspect

        job = inspect(paths, step=step, cache=cache)
        if job.errors:
            raise failure(job.errors[0])
        for trace in job.traces:
            _refuse_empty(trace.path, trace.findings)
        _, source = max(
            zip(job.traces, paths, strict=True),
            key=lambda pair: (pair[0].kernel_time_ns > 0, pair[0].steps.median_ns or 0),
        )
        job_findings = job._report.findings
    analysis = analysis_of(source, step, cache=cache)
    findings = trace_findings(analysis)
    _refuse_empty(analysis.recording.path, findings)
    return analysis, findings + job_findings


def _refuse_empty(path: str, findings: list[Finding]) -> None:
    for finding in findings:
        if finding.rule == "empty-capture" and finding.severity == "error":
            message = (
                f"It is an empty capture ({finding.cause}) and cannot be compared; `traceql inspect` gives the fix."
            )
            raise failure(FileError(valid_unicode(path), message))

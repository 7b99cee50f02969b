"""`traceql check`: turn findings and limits into pass or fail."""

from collections.abc import Iterable, Iterator

import msgspec

from traceql.api.baseline import Baseline, read_baseline
from traceql.running.engines import Reading, reduce_files
from traceql.running.assembly import assemble
from traceql.running.paths import PathLike, find_traces
from traceql.detectors import require_rule
from traceql.model.settings import Settings
from traceql.model.summary import COUNTED, DIRECTIONS, Digest, Failure, FileError, Finding, Report, TraceSummary
from traceql.model.wording import duration, plural, shorten, valid_unicode

_NAME_STEPS = "Mark the steps, or name their range with --step."


def check_paths(
    arguments: Iterable[PathLike], settings: Settings, reading: Reading, *, quick: bool = False
) -> tuple[Report, list[Digest]]:
    for rule in settings.fail_on:
        require_rule(rule)
    baseline = read_baseline(settings.baseline) if settings.baseline else None
    paths, errors = find_traces(arguments, settings.exclude)
    glanced = dict(_glance(paths)) if quick and not _needs_whole_trace(settings) else {}
    rest = [path for path in paths if path not in glanced]
    reduced = reduce_files(rest, settings, reading) if rest else []
    by_path: dict[str, Digest | FileError] = {**glanced, **dict(zip(rest, reduced, strict=True))}
    report, digests = assemble([*(by_path[path] for path in paths), *errors], settings)
    return judged(report, digests, settings, baseline), digests


def judged(report: Report, digests: list[Digest], settings: Settings, baseline: Baseline | None = None) -> Report:
    failures = [failure for digest in digests for failure in _failures(digest, settings, baseline)]
    failures += _failing(None, report.findings, settings)
    return msgspec.structs.replace(report, failures=failures, passed=not failures and not report.errors)


def _needs_whole_trace(settings: Settings) -> bool:
    limits = (settings.require_kernel, settings.forbid_kernel, settings.fail_on, settings.baseline)
    return any(limits) or settings.min_kernels > 1 or settings.max_step_ms is not None


def _glance(paths: list[str]) -> Iterator[tuple[str, Digest]]:
    from traceql.readers.quick import format_if_has_kernel

    for path in paths:
        if found := format_if_has_kernel(path):
            summary = TraceSummary(
                path=valid_unicode(path),
                format=found,
                quick=True,
                complete=False,
                counts=dict.fromkeys(COUNTED, 0) | {"kernels": 1},
                copy_bytes=dict.fromkeys(DIRECTIONS, 0),
            )
            yield path, Digest(summary)


def _failing(path: str | None, findings: list[Finding], settings: Settings) -> list[Failure]:
    return [
        Failure(path, finding.rule, f"{f'({finding.cause}) ' if finding.cause else ''}{finding.message}", finding.fix)
        for finding in findings
        if finding.severity == "error" or (finding.rule in settings.fail_on and finding.rule != "empty-capture")
    ]


def _failures(digest: Digest, settings: Settings, baseline: Baseline | None) -> Iterator[Failure]:
    trace = digest.summary
    yield from _failing(trace.path, trace.findings, settings)
    if any(finding.rule == "empty-capture" for finding in trace.findings):
        return  # reported above, or a frontend's and excused
    checks = (
        _kernel_failures(digest, settings),
        _step_failures(trace, settings),
        _regressions(digest, settings, baseline),
    )
    yield from (Failure(trace.path, *reason) for reasons in checks for reason in reasons)


def _kernel_failures(digest: Digest, settings: Settings) -> Iterator[tuple[str, str, str]]:
    trace = digest.summary
    if trace.format == "log":
        yield "min-kernels", "A log cannot show that kernels were captured.", "Check the trace itself."
    elif (count := trace.counts["kernels"]) < settings.min_kernels:
        yield (
            "min-kernels",
            f"It has {plural(count, 'kernel')}, not {settings.min_kernels:,}.",
            "Record more working steps.",
        )
    hidden = next((finding for finding in trace.findings if finding.rule == "graphs-hide-kernels"), None)
    for pattern in settings.require_kernel:
        if digest.kernel_matches[pattern] is None:
            cited = f" See graphs-hide-kernels: {hidden.message}" if hidden else ""
            fix = hidden.fix if hidden else "Check that the code path ran; the kernels_by_name table lists what did."
            yield "require-kernel", f"No kernel matches '{shorten(pattern)}'.{cited}", fix
    for pattern in settings.forbid_kernel:
        if (name := digest.kernel_matches[pattern]) is not None:
            message = f"The kernel {shorten(name, 120)} matches '{shorten(pattern)}'."
            yield "forbid-kernel", message, "Find what launches it: the launches table gives its step."


def _step_failures(trace: TraceSummary, settings: Settings) -> Iterator[tuple[str, str, str]]:
    limit, median = settings.max_step_ms, trace.steps.median_ns
    if limit is not None and median is None:
        yield "max-step-ms", "It has no working steps to time.", _NAME_STEPS
    elif limit is not None and median is not None and median > limit * 1e6:
        message = f"The median step takes {median / 1e6:,.3f} ms, over the limit of {limit:g} ms."
        yield "max-step-ms", message, "`traceql inspect` shows where the step goes."


def _regressions(digest: Digest, settings: Settings, baseline: Baseline | None) -> Iterator[tuple[str, str, str]]:
    if baseline is None:
        return
    trace = digest.summary
    reference, median = baseline.reference_for(trace), digest.steady_median_ns
    accept = "If that is intended, write a new one with --save-baseline."
    if reference.median_ns is None or median is None:
        yield (
            "baseline",
            f"The {'trace' if median is None else 'baseline'} has no steady steps to compare.",
            _NAME_STEPS,
        )
    elif median > reference.median_ns * (1 + settings.max_slowdown / 100):
        other_gpu = " It was recorded on another GPU." if reference.gpus and trace.gpus != reference.gpus else ""
        message = (
            f"The median step takes {duration(median)} against {duration(reference.median_ns)} in the baseline, "
            f"more than {settings.max_slowdown:g}% slower.{other_gpu}"
        )
        yield "baseline", message, f"`traceql compare` with the earlier trace shows what changed. {accept}"
    for finding in trace.findings:
        if finding.severity == "warning" and finding.rule not in reference.warnings:
            yield "baseline", f"{finding.rule} is new since the baseline: {finding.message}", f"{finding.fix} {accept}"

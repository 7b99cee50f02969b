"""Assertions for pytest. A failure shows the cause and the fix. Each takes a file, a directory, a glob or a `Trace`."""

from traceql.api.gate import judged
from traceql.api.inspection import Inspection, inspect
from traceql.running.paths import PathLike
from traceql.api.trace import Trace
from traceql.detectors import require_rule
from traceql.model.errors import TraceError
from traceql.reports.phrases import title
from traceql.model.settings import Settings
from traceql.model.summary import FileError
from traceql.model.wording import printable

__all__ = ["assert_has_kernels", "assert_no_findings", "assert_not_slower"]


def _fail(errors: list[FileError], reasons: list[str]) -> None:
    __tracebackhide__ = True
    if lines := [f"{error.path}: {error.message}" for error in errors] + reasons:
        raise AssertionError("\n".join(map(printable, lines[:20])))


def _inspected(source: Trace | PathLike) -> Inspection:
    __tracebackhide__ = True
    try:
        return inspect(source)
    except TraceError as error:
        raise AssertionError(str(error)) from None


def assert_has_kernels(path: Trace | PathLike, min_kernels: int = 1) -> None:
    """There is a trace, and every one is readable, complete and holds that many kernels."""
    __tracebackhide__ = True
    result = _inspected(path)
    failures = judged(result._report, result._digests, Settings(min_kernels=min_kernels)).failures
    _fail(result.errors, [f"{one.path}: {one.check}: {one.message} Fix: {one.fix}" for one in failures])


def assert_no_findings(path: Trace | PathLike, *rules: str) -> None:
    """None of the rules fires; with no rules, nothing above a note does."""
    __tracebackhide__ = True
    for rule in rules:
        require_rule(rule)
    result = _inspected(path)
    found = [
        f for f in result.findings if (f.rule in rules if rules else f.severity != "note") or f.severity == "error"
    ]
    _fail(result.errors, [f"{title(finding)}: {finding.message} Fix: {finding.fix}" for finding in found])


def assert_not_slower(before: Trace | PathLike, after: Trace | PathLike, max_slowdown: float = 10) -> None:
    """The median steady step of `after` is at most `max_slowdown` percent longer."""
    __tracebackhide__ = True
    from traceql.api.comparison import compare, exceeds

    try:
        result = compare(before, after)
        too_slow = exceeds(result, max_slowdown)
    except TraceError as error:
        raise AssertionError(str(error)) from None
    if too_slow:
        raise AssertionError(f"More than {max_slowdown:g}% slower.\n{result!r}")

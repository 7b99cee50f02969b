"""Assertions for pytest. A failure shows the cause and the fix. Each takes a file, a directory, a glob or a `Trace`."""

from collections.abc import Iterator
from contextlib import contextmanager

from traceql.api.checking import check
from traceql.api.comparison import compare
from traceql.api.inspection import inspect
from traceql.api.rules import explain
from traceql.api.trace import Trace
from traceql.model.errors import TraceError
from traceql.model.settings import Settings
from traceql.model.summary import FileError
from traceql.model.wording import printable
from traceql.reports.phrases import title
from traceql.running.paths import PathLike
from traceql.running.settings import load_settings

__all__ = ["assert_has_kernels", "assert_no_findings", "assert_not_slower"]


def _fail(errors: list[FileError], reasons: list[str]) -> None:
    __tracebackhide__ = True
    if lines := [f"{error.path}: {error.message}" for error in errors] + reasons:
        raise AssertionError("\n".join(map(printable, lines[:20])))


@contextmanager
def _failing_on_bad_input() -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except TraceError as error:
        raise AssertionError(str(error)) from None


def assert_has_kernels(path: Trace | PathLike, min_kernels: int = 1) -> None:
    """There is a trace, and every one is readable, complete and holds that many kernels."""
    __tracebackhide__ = True
    with _failing_on_bad_input():
        own = load_settings()  # without the project's limits, which are for `check`
        result = check(
            path, settings=Settings(min_kernels=max(min_kernels, 1), thresholds=own.thresholds, names=own.names)
        )
    _fail(result.errors, [f"{one.path}: {one.check}: {one.message} Fix: {one.fix}" for one in result.failures])


def assert_no_findings(path: Trace | PathLike, *rules: str) -> None:
    """None of the rules fires; with no rules, nothing above a note does."""
    __tracebackhide__ = True
    for rule in rules:
        explain(rule)
    with _failing_on_bad_input():
        result = inspect(path)
    found = [
        f for f in result.findings if (f.rule in rules if rules else f.severity != "note") or f.severity == "error"
    ]
    _fail(result.errors, [f"{title(finding)}: {finding.message} Fix: {finding.fix}" for finding in found])


def assert_not_slower(before: Trace | PathLike, after: Trace | PathLike, max_slowdown: float = 10) -> None:
    """The steady step of `after` is at most `max_slowdown` percent longer, and both captures are whole."""
    __tracebackhide__ = True
    with _failing_on_bad_input():
        result = compare(before, after)
        reason = result.failure(max_slowdown)
    if reason:
        raise AssertionError(f"{printable(reason)}\n{result!r}")

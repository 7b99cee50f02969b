"""Tells you whether a GPU capture is any good, and where the step went.

Names are imported on first use, so that `traceql.capture` and `traceql --help` do not pay for Polars.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from traceql.model.errors import TraceError
from traceql.model.version import __version__

if TYPE_CHECKING:
    from traceql import capture, plots, testing
    from traceql.api.comparison import Comparison, compare
    from traceql.api.inspection import Inspection, inspect
    from traceql.api.sql import query
    from traceql.api.trace import Trace, load
    from traceql.model.summary import Finding

__all__ = [
    "Comparison",
    "Finding",
    "Inspection",
    "Trace",
    "TraceError",
    "__version__",
    "capture",
    "compare",
    "inspect",
    "load",
    "plots",
    "query",
    "testing",
]

_HOMES = {
    "Comparison": "api.comparison",
    "compare": "api.comparison",
    "Finding": "model.summary",
    "Inspection": "api.inspection",
    "inspect": "api.inspection",
    "query": "api.sql",
    "Trace": "api.trace",
    "load": "api.trace",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(import_module(f"traceql.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"traceql.{name}")
    raise AttributeError(f"module 'traceql' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)

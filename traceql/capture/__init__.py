"""Record captures that idle passes cannot use up, and time named blocks.

Importing this loads neither torch nor the analysis.
"""

from traceql.capture.context import ProfilingContext, profiling_context
from traceql.capture.gate import Capture
from traceql.capture.sinks import JsonLinesSink, LoggingSink, MlflowSink, WandbSink

__all__ = [
    "Capture",
    "JsonLinesSink",
    "LoggingSink",
    "MlflowSink",
    "ProfilingContext",
    "WandbSink",
    "profiling_context",
]

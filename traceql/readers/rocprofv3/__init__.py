"""The JSON of ROCm's rocprofv3."""

import re
from typing import TYPE_CHECKING

from traceql.model.frames import Wanted
from traceql.model.metadata import Traits
from traceql.readers.format import Format
from traceql.readers.source import Source

if TYPE_CHECKING:
    from traceql.model.recording import Recording


def _read(source: Source, _: Wanted) -> "Recording":
    from traceql.readers.rocprofv3.frames import build_recording

    return build_recording(source)


FORMAT = Format(
    "rocprofv3",
    Traits(
        "rocprofv3 trace",
        turn_on="pass --kernel-trace to rocprofv3",
        begin="Pass --kernel-trace, or --runtime-trace, to rocprofv3.",
    ),
    lambda source: bool(re.match(rb'\s*\{\s*"rocprofiler-sdk-tool"', source.head)),
    _read,
)

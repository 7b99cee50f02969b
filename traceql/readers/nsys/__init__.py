"""Nsight Systems: SQLite exports of any version, and reports by way of `nsys export`."""

from contextlib import nullcontext
from typing import TYPE_CHECKING

from traceql.readers.source import Source

if TYPE_CHECKING:
    from traceql.model.recording import Recording


def read_nsys(source: Source, *, is_report: bool, launch_shapes: bool) -> "Recording":
    from traceql.readers.nsys.frames import build_recording
    from traceql.readers.nsys.program import exported

    with (
        source.as_file(".nsys-rep" if is_report else ".sqlite") as file,
        exported(file) if is_report else nullcontext(file) as database,
    ):
        return build_recording(source, database, launch_shapes=launch_shapes)

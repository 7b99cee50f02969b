"""Nsight Systems: SQLite exports of any version, and reports by way of `nsys export`."""

from contextlib import closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from traceql.model.frames import Wanted
from traceql.model.metadata import Traits
from traceql.readers.format import Format
from traceql.readers.nsys.database import KERNEL_TABLES, connect, export_tables, is_cut_off, is_other_database
from traceql.readers.source import Source
from traceql.vocabulary.files import REPORT_SUFFIXES

if TYPE_CHECKING:
    from traceql.model.recording import Recording


def _is_database(source: Source) -> bool:
    return source.head.startswith(b"SQLite format 3\0")


def _recognises(source: Source) -> bool:
    is_named_so = source.path.lower().endswith(REPORT_SUFFIXES) and not source.opens_as_json
    return _is_database(source) or source.head.startswith(b"NVIDIA Tegra Profiler Report") or is_named_so


def _read(source: Source, wanted: Wanted) -> "Recording":
    from traceql.readers.nsys.frames import build_recording
    from traceql.readers.nsys.program import exported

    with (
        source.as_file(".sqlite" if _is_database(source) else ".nsys-rep") as file,
        nullcontext(file) if _is_database(source) else exported(file) as database,
    ):
        return build_recording(source, database, wanted)


def _has_kernel(source: Source) -> bool:
    if source.compressed or not _is_database(source):
        return False
    path = Path(source.path)
    tables = export_tables(path).intersection(KERNEL_TABLES)
    with closing(connect(path)) as connection:
        found = any(connection.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone() for table in tables)
    return found and not is_cut_off(path)


def _is_trace(source: Source) -> bool:
    return source.compressed or not _is_database(source) or not is_other_database(Path(source.path))


FORMAT = Format(
    "nsys",
    Traits(
        "nsys export",
        options=("emit_nvtx(record_shapes=True) for FLOPs", None),
        turn_on="add cuda to nsys --trace",
        begin="Check that the run reaches the start of its capture range (cudaProfilerStart, or the NVTX range).",
    ),
    _recognises,
    _read,
    is_trace=_is_trace,
    has_kernel=_has_kernel,
)

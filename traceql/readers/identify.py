"""What a file is, by its content."""

import json
import re
from pathlib import Path
from typing import Literal

from traceql.model.errors import TraceError
from traceql.readers.source import Source, open_source

Reader = Literal["chrome", "sqlite", "nsys-rep", "log"]
MANIFEST = "traceql-export.json"
REPORT_SUFFIXES = (".nsys-rep", ".qdrep")

_TRACE_NAME = re.compile(r"\.(json|trace|sqlite3?|nsys-rep|qdrep|qdstrm)(\.(gz|zstd?))?$", re.IGNORECASE)
_CHROME_SIGN = re.compile(rb'"traceEvents"\s*:|\A\s*\[\s*\{.*"ph"\s*:', re.DOTALL)
_KINETO_HEADER = re.compile(rb'"(schemaVersion|deviceProperties|distributedInfo)"')
_STREAM = "It is a raw Nsight Systems stream (.qdstrm); convert it with QdstrmImporter from the same nsys version."
_COMPUTE = "It is an Nsight Compute report, which holds counters and no timeline; record with nsys or torch.profiler."
_PERFETTO = "It is a Perfetto protobuf trace; convert it with `traceconv json`, or pass the profiler's own JSON."
_BY_SUFFIX = {".qdstrm": _STREAM, ".ncu-rep": _COMPUTE, ".pftrace": _PERFETTO, ".perfetto-trace": _PERFETTO}
_BY_CONTENT = {
    rb"version https://git-lfs": "It is a Git LFS pointer, not the trace itself; run `git lfs pull`.",
    rb"(?i)\s*(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body|!--)": "It is an HTML page, perhaps from a failed "
    "download; fetch the raw file.",
    rb"\x80[\x02-\x05]": "It is a pickle, such as a memory snapshot, which traceql never opens; view it at "
    "pytorch.org/memory_viz, or pass a profiler trace.",
    rb"NVR\0": _COMPUTE,
    rb"PK\x03\x04|(?s:.{257})ustar|BZh\d|\xfd7zXZ|7z\xbc\xaf": "It is an archive; unpack it and pass its traces.",
    rb"PAR1": "It is a single Parquet file; pass the directory that `traceql export` wrote.",
}


def is_export(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def reader_for(source: Source) -> Reader:
    """Raises, saying what the file is, if no reader takes it."""
    head, suffix = source.head, Path(source.path).suffix.lower()
    if not head.strip():
        if source.damage:
            raise TraceError(f"Nothing can be read from it because {source.damage[0]}; copy or record it again.")
        raise TraceError("It is empty: the profiler never wrote it; let the job finish saving, or record again.")
    if head.startswith(b"SQLite format 3\0"):
        return "sqlite"
    for signature, sentence in _BY_CONTENT.items():
        if re.match(signature, head):
            raise TraceError(sentence)
    if re.match(rb'\s*(\[\s*(\{|\]\s*$|\[|$)|\{\s*("|\}|$))', head) and not _is_json_lines(head):
        return "chrome"
    if suffix in _BY_SUFFIX:
        raise TraceError(_BY_SUFFIX[suffix])
    if head.startswith(b"NVIDIA Tegra Profiler Report") or suffix in REPORT_SUFFIXES:
        return "nsys-rep"
    if len(re.findall(rb"[\0-\x06\x0e-\x1a]", head[:4096])) > len(head[:4096]) // 100:
        if head.startswith(b"\n"):  # field 1, length-delimited: the first TracePacket
            raise TraceError(_PERFETTO)
        raise TraceError("It is binary data of no known kind; pass a torch.profiler trace or an nsys export.")
    if re.search(rb'"traceEvents"\s*:\s*\[', head):
        raise TraceError("It is a trace with other text before it; remove everything before its first brace.")
    return "log"


def _is_json_lines(head: bytes) -> bool:
    first, _, rest = head.lstrip().partition(b"\n")
    if not first.startswith(b"{") or b'"traceEvents"' in first or not _parses(first):
        return False
    return bool(rest.strip()) or b'"seconds"' in first or b"profiling/Time taken" in first


def _parses(text: bytes) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def belongs_in_listing(path: Path) -> bool:
    """Whether a directory's file is a trace, or was meant to be one: leaving out a broken one would hide a failure."""
    named_like_one = bool(_TRACE_NAME.search(path.name))
    try:
        with open_source(str(path)) as source:
            reader = reader_for(source)
    except (TraceError, OSError):
        return named_like_one
    if reader == "sqlite":
        from traceql.readers.nsys.database import is_other_database

        return source.compressed or not is_other_database(path)
    if reader == "nsys-rep" or (reader == "chrome" and _CHROME_SIGN.search(source.head)):
        return True
    if not named_like_one or ".trace." in path.name or path.suffix.startswith(".sqlite"):
        return named_like_one
    cut_in_header = len(source.head) < 32 or _KINETO_HEADER.search(source.head) or source.damage
    return reader == "chrome" and bool(cut_in_header) and not _parses(source.head)

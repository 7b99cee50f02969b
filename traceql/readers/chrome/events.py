"""Events to tab-separated lines. This runs in worker processes too, so it does without Polars."""

import re
import zlib
from functools import cache, lru_cache
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from traceql.vocabulary.host import ANNOTATION
from traceql.model.wording import valid_unicode

# Most events are whole ones on the host. They get short lines, in a section of their own, which parse twice as fast.
SECTION_BREAK = b"\0"
SHORT_FIELDS = ("blank", "frame", "phase", "name", "pid", "tid", "ts", "dur", "correlation")
# A long line goes on with these, as far as it needs.
NUMBER_FIELDS = (
    *("device", "bytes", "allocated_bytes", "reserved_bytes", "stream", "host_pid"),
    *("grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z", "group_size"),
)
COLLECTIVE_FIELDS = ("collective", "group", "group_ranks")

_FRAME_BY_CATEGORY = {
    **dict.fromkeys(("kernel", "concurrent_kernel"), "kernels"),
    **dict.fromkeys(("gpu_memcpy", "memcpy"), "copies"),
    **dict.fromkeys(("gpu_memset", "memset"), "memsets"),
    **dict.fromkeys(("cpu_op", "operator", ""), "operator"),
    **dict.fromkeys(("python_function", "fee"), "python"),
    **dict.fromkeys(("gpu_user_annotation", "cuda_sync", "cuda_event", "overhead", "trace"), "ignored"),
    "user_annotation": "ranges",
    "gpu_graph": "graphs",
    "cuda_profiler_range": "counters",
}
_GPU_FRAMES = {"kernels", "copies", "memsets", "graphs"}
_ELEMENT_BYTES = {
    **dict.fromkeys(("Byte", "Char", "Bool", "Float8_e4m3fn", "Float8_e5m2", "Float8_e4m3fnuz"), 1),
    **dict.fromkeys(("Half", "BFloat16", "Short"), 2),
    **dict.fromkeys(("Float", "Int"), 4),
    **dict.fromkeys(("Double", "Long", "ComplexFloat"), 8),
}


class Args(Struct, gc=False):
    correlation: Any = None
    device: Any = None
    stream: Any = None
    size: Any = field(default=None, name="bytes")
    grid: Any = None
    block: Any = None
    host_pid: Any = field(default=None, name="host pid")
    collective: Any = field(default=None, name="Collective name")
    group: Any = field(default=None, name="Process Group Name")
    group_ranks: Any = field(default=None, name="Process Group Ranks")
    group_size: Any = field(default=None, name="Group size")
    elements_in: Any = field(default=None, name="In msg nelems")
    elements_out: Any = field(default=None, name="Out msg nelems")
    dtype: Any = None
    memory_kind: Any = field(default=None, name="Device Type")
    memory_device: Any = field(default=None, name="Device Id")
    memory_change: Any = field(default=None, name="Bytes")
    allocated: Any = field(default=None, name="Total Allocated")
    reserved: Any = field(default=None, name="Total Reserved")


_NO_ARGS = Args()


class Event(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Raw = Raw(b"")  # kept as text: epoch microseconds with decimals do not fit a float
    dur: Raw = Raw(b"")
    args: Args | None = None


_is_annotation = re.compile(ANNOTATION).search
_decode_events = msgspec.json.Decoder(list[Event]).decode


@cache
def _keep_freed_memory() -> None:
    """glibc keeps free memory up to twice the largest block freed so far. Below that, each chunk's pages fault anew."""
    bytes(8 << 20)


def decode_chunk(chunk: bytes) -> bytes | None:
    """The lines of a run of whole events, or None if it is anything else."""
    _keep_freed_memory()
    try:
        return to_lines(_decode_events(b"[%b]" % chunk.rstrip(b", \t\r\n")))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def to_lines(events: list[Event]) -> bytes:
    """The short lines, `SECTION_BREAK`, then the long ones."""
    short: list[bytes | Raw] = [b""]
    long: list[bytes | Raw] = [b""]
    for event in events:
        phase = event.ph
        if phase == "X" or phase == "B" or phase == "E":
            frame, start = _line_start(phase, event.cat, event.name, event.pid, event.tid)
            fields = short if phase == "X" else long  # halves are paired by their order, so they stay together
            if frame == "api_calls":
                correlation = (event.args or _NO_ARGS).correlation
                rest = b"%d\n" % correlation if type(correlation) is int else _integer(correlation) + b"\n"
            elif frame in _GPU_FRAMES:
                fields, rest = long, _gpu_fields(event) + b"\n"
            else:
                rest = b"\n"
        elif event.name == "[memory]":
            fields, start, rest = long, b"memory\tX\t\t\t", _memory_fields(event.args or _NO_ARGS) + b"\n"
        else:
            continue
        fields += (start, event.ts, event.dur, rest)
    return SECTION_BREAK.join((_joined(short), _joined(long)))


def has_kernel(lines: bytes) -> bool:
    return b"\n\tkernels\t" in b"\n" + lines.partition(SECTION_BREAK)[2]


def _joined(fields: list[bytes | Raw]) -> bytes:
    """One join of all fields is faster than formatting each line. It puts a tab before each: the `blank` field."""
    text = b"\t".join(fields)
    if b'"' not in text and text.count(b"\n") == len(fields) // 4:
        return text
    for times in (slice(2, None, 4), slice(3, None, 4)):  # one may be a string, or a list spread over lines
        fields[times] = [b"?".join(bytes(time).strip(b'" ').split()) for time in fields[times]]
    return b"\t".join(fields)


@lru_cache(maxsize=1 << 15)
def _line_start(
    phase: str, category: str, name: str, pid: int | str | None, tid: int | str | None
) -> tuple[str, bytes]:
    category = category.lower()
    frame = _FRAME_BY_CATEGORY.get(category, "api_calls" if category.endswith(("runtime", "_driver")) else "other")
    if pid == "CUDA functions":
        frame = "kernels"
    elif frame == "operator" and _is_annotation(name):
        frame = "ranges"
    return frame, b"\t".join((frame.encode(), phase.encode(), _escaped(name), _track(pid), _track(tid)))


def _escaped(text: Any) -> bytes:
    """JSON's escapes keep tabs and line breaks out of a line."""
    return b"" if text is None else msgspec.json.encode(valid_unicode(str(text)))[1:-1]


@lru_cache(maxsize=4096)
def _track(label: int | str | None) -> bytes:
    """A pid or tid as a number. Labels without one get a stable negative number."""
    if label is None:
        return b"0"
    number = re.fullmatch(r"(?:stream |thread )?(-?\d{1,18})(?:\.0)?", str(label))
    return number[1].encode() if number else b"-%d" % zlib.crc32(str(label).encode(errors="replace"))


def as_integer(value: Any) -> int | None:
    try:
        number = int(float(value)) if isinstance(value, str) and not value.isdigit() else int(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if abs(number) < 2**63 else None


def _integer(value: Any) -> bytes:
    if type(value) is not int and (value is None or (value := as_integer(value)) is None):
        return b""
    return b"%d" % value


def _triple(value: Any) -> bytes:
    try:
        return b"%d\t%d\t%d" % tuple(value)
    except (TypeError, ValueError, OverflowError):
        return b"\t".join(map(_integer, value)) if isinstance(value, list) and len(value) == 3 else b"\t\t"


def _gpu_fields(event: Event) -> bytes:
    args = event.args or _NO_ARGS
    if args.collective is None and args.size is None and args.host_pid is None:
        try:  # the usual kernel, in one step
            numbers = (args.correlation, args.device, args.stream, *args.grid, *args.block)
            return b"%d\t%d\t\t\t\t%d\t\t%d\t%d\t%d\t%d\t%d\t%d" % numbers
        except (TypeError, ValueError, OverflowError):
            pass
    size, collective = args.size, b""
    if args.collective is not None:
        elements = max(as_integer(args.elements_in) or 0, as_integer(args.elements_out) or 0)
        size = elements * _ELEMENT_BYTES.get(str(args.dtype), 0) or size
        texts = map(_escaped, (args.collective, args.group, args.group_ranks))
        collective = b"\t".join((_integer(args.group_size), *texts))
    return b"%b\t%b\t%b\t\t\t%b\t%b\t%b\t%b\t%b" % (
        _integer(args.correlation),
        _integer(args.device) or _integer(event.pid),
        _integer(size),
        _integer(args.stream) or _track(event.tid),
        _integer(args.host_pid),
        _triple(args.grid),
        _triple(args.block),
        collective,
    )


def _memory_fields(args: Args) -> bytes:
    device = args.memory_device if as_integer(args.memory_kind) else None  # kind 0 is the host
    return b"\t".join(map(_integer, (None, device, args.memory_change, args.allocated, args.reserved)))

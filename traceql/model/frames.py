"""Every frame and column, with its type and meaning. The schema page in docs/ is generated from this."""

from typing import NamedTuple

import polars as pl


class Column(NamedTuple):
    dtype: type[pl.DataType]
    meaning: str


class Frame(NamedTuple):
    row: str
    columns: dict[str, Column]


def _integer(meaning: str) -> Column:
    return Column(pl.Int64, meaning)


def _text(meaning: str) -> Column:
    return Column(pl.String, meaning)


_EVENT = {
    "name": _text("Readable name"),
    "start_ns": _integer("Start, in nanoseconds from `origin_ns`; null if the recorded time is impossible"),
    "end_ns": _integer("End; null if impossible or never recorded"),
    "pid": _integer("Host process"),
}
_ON_GPU = _EVENT | {
    "device": _integer("GPU index"),
    "stream": _integer("Stream id"),
    "correlation": _integer("Links the row to its call in `api_calls`, within one `pid`"),
}
_ON_HOST = _EVENT | {"tid": _integer("Host thread")}
LAUNCH_SHAPE = [f"{kind}_{axis}" for kind in ("grid", "block") for axis in "xyz"]

FRAMES = {
    "kernels": Frame(
        "a kernel run",
        _ON_GPU
        | {"short_name": _text("The function's name without namespaces, templates and parameters")}
        | {name: _integer("Blocks in the grid" if "grid" in name else "Threads in a block") for name in LAUNCH_SHAPE}
        | {
            "collective": _text("`all_reduce`, `all_gather`, `send_recv`, ...; null for a compute kernel"),
            "group": _text("A collective's process group"),
            "group_ranks": _text("The ranks of that group, as recorded"),
            "group_size": _integer("How many ranks it has"),
            "bytes": _integer("A collective's message: the larger of its input and output"),
        },
    ),
    "copies": Frame(
        "a memcpy or a page migration",
        _ON_GPU
        | {
            "direction": _text("`h2d`, `d2h`, `d2d`, `p2p` or `h2h`"),
            "bytes": _integer("Bytes moved"),
            "pinned": Column(pl.Boolean, "Whether the host side is page-locked"),
            "unified": Column(pl.Boolean, "Whether it is a unified-memory migration"),
        },
    ),
    "memsets": Frame("a memset", _ON_GPU | {"bytes": _integer("Bytes set")}),
    "graphs": Frame("a CUDA graph recorded as a whole", _ON_GPU),
    "api_calls": Frame(
        "a runtime or driver call", _ON_HOST | {"correlation": _integer("Links the call to the GPU rows it caused")}
    ),
    "ranges": Frame("a host-side annotation (`record_function`, NVTX)", _ON_HOST),
    "ops": Frame("a framework operator or Python call", _ON_HOST | {"kind": _text("`operator`, `python` or `other`")}),
    "memory": Frame(
        "an allocator sample",
        {
            "time_ns": _integer("When, in nanoseconds from `origin_ns`"),
            "pid": _EVENT["pid"],
            "device": _integer("GPU index; null for host memory"),
            "bytes": _integer("Bytes allocated, or freed if negative"),
            "allocated_bytes": _integer("Bytes in use afterwards"),
            "reserved_bytes": _integer("Bytes held by the allocator afterwards"),
        },
    ),
    "timers": Frame(
        "a duration from a log",
        {
            "step": _integer("The log's own step number; it repeats while a loop idles"),
            "name": _text("Timer name; `step` is the whole step and `idle` a whole pass without work"),
            "duration_ns": _integer("Nanoseconds"),
            "position": _integer("Which pass of the loop, from 0"),
            "within": _text("The timer that encloses this one, where the log tells"),
        },
    ),
}
GPU_FRAMES = ("kernels", "copies", "memsets", "graphs")
HOST_FRAMES = ("api_calls", "ranges", "ops")
EVENT_FRAMES = GPU_FRAMES + HOST_FRAMES

"""A trace as Chrome trace JSON, which Perfetto opens and traceql reads back."""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from traceql.analysis.intervals import LENGTH, START
from traceql.analysis.trace import Analysis
from traceql.system.atomic import replacing
from traceql.model.errors import UsageError
from traceql.model.names import each, per_name
from traceql.model.frames import EVENT_FRAMES, GPU_FRAMES
from traceql.model.version import __version__

_CATEGORIES = {
    "kernels": "kernel",
    "copies": "gpu_memcpy",
    "memsets": "gpu_memset",
    "graphs": "gpu_graph",
    "api_calls": "cuda_runtime",
    "ranges": "user_annotation",
}
_OP_CATEGORIES = {"operator": "cpu_op", "python": "python_function", "other": "other"}
_ROWS_PER_WRITE = 100_000
_FIRST_GPU_TRACK = 1 << 24  # above every real pid


def write_chrome_trace(analysis: Analysis, path: Path) -> None:
    meta, first = analysis.meta, analysis.span[0]
    if meta.format == "log":
        raise UsageError("A log has no timeline to show in Perfetto; export it as Parquet.")
    header = {
        "traceqlVersion": __version__,
        "distributedInfo": {"rank": meta.rank, "world_size": meta.world_size},
        "deviceProperties": [{"name": name} for name in meta.gpus],
        "baseTimeNanoseconds": meta.origin_ns and meta.origin_ns + first,
        "WARNING": meta.messages,
    }
    with replacing(path) as partial, (gzip.open if path.suffix == ".gz" else open)(partial, "wb") as file:
        file.write(json.dumps(header)[:-1].encode() + b', "traceEvents": [\n')
        for index, events in enumerate(filter(None, _events(analysis, first))):
            file.write(((",\n" if index else "") + events).encode())
        file.write(b"\n]}\n")


def _events(analysis: Analysis, first: int) -> Iterator[str]:
    for process in analysis.processes:
        for device in process.activity.gpu["device"].unique().drop_nulls().sort():
            track = _FIRST_GPU_TRACK * (device + 1) + (process.pid or 0)
            yield json.dumps({"ph": "M", "name": "process_name", "pid": track, "args": {"name": f"GPU {device}"}})
    for name in (*EVENT_FRAMES, "memory"):
        frame = analysis.frames[name].drop_nulls("time_ns" if name == "memory" else "end_ns")
        for rows in frame.iter_slices(_ROWS_PER_WRITE):
            line = _sample(first) if name == "memory" else _span(name, rows, first)
            yield rows.select(line.str.join(",\n")).item()


def _microseconds(ns: pl.Expr) -> pl.Expr:
    return pl.format("{}.{}", ns // 1000, (ns % 1000).cast(pl.String).str.zfill(3))


def _object(fields: dict[str, pl.Expr]) -> pl.Expr:
    """JSON from expressions that are JSON already; null fields are left out."""
    pairs = (pl.lit(f'"{key}":') + value.cast(pl.String) for key, value in fields.items())
    return pl.lit("{") + pl.concat_str(pl.lit(None, pl.String), *pairs, separator=",", ignore_nulls=True) + pl.lit("}")


def _quoted(rows: pl.DataFrame, column: str) -> pl.Expr:
    return pl.lit(per_name(rows[column], each(json.dumps)))


def _span(name: str, rows: pl.DataFrame, first: int) -> pl.Expr:
    args = {column: pl.col(column) for column in ("correlation", "device", "stream", "bytes") if column in rows}
    pid, tid = pl.col("pid"), pl.col("stream" if name in GPU_FRAMES else "tid")
    if name in GPU_FRAMES:
        args["host pid"] = pid
        pid = (pl.col("device").fill_null(0).cast(pl.Int64) + 1) * _FIRST_GPU_TRACK + pid
    if name == "kernels":
        args |= {shape: pl.format("[{},{},{}]", *(f"{shape}_{axis}" for axis in "xyz")) for shape in ("grid", "block")}
        args |= {"Collective name": _quoted(rows, "collective"), "Group size": pl.col("group_size")}
        args |= {"Process Group Name": _quoted(rows, "group"), "Process Group Ranks": _quoted(rows, "group_ranks")}
    category = pl.col("kind").cast(pl.String).replace(_OP_CATEGORIES) if name == "ops" else pl.lit(_CATEGORIES[name])
    fields = {
        "ph": pl.lit('"X"'),
        "cat": pl.format('"{}"', category),
        "name": _quoted(rows, "name"),
        "pid": pid,
        "tid": tid,
    }
    return _object(fields | {"ts": _microseconds(START - first), "dur": _microseconds(LENGTH), "args": _object(args)})


def _sample(first: int) -> pl.Expr:
    args = {
        "Device Type": pl.col("device").is_not_null().cast(pl.Int8),
        "Device Id": pl.col("device"),
        "Bytes": pl.col("bytes"),
        "Total Allocated": pl.col("allocated_bytes"),
        "Total Reserved": pl.col("reserved_bytes"),
    }
    time = _microseconds((pl.col("time_ns") - first).clip(lower_bound=0))
    fields = {"ph": pl.lit('"i"'), "name": pl.lit('"[memory]"'), "pid": pl.col("pid"), "tid": pl.col("pid"), "ts": time}
    return _object(fields | {"args": _object(args)})

"""An export's event tables as frames."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import sqlalchemy as sa

from traceql.system.cores import available_cores
from traceql.model.errors import TraceError
from traceql.model.names import Named
from traceql.readers.nsys.database import KERNEL_TABLES, is_cut_off
from traceql.readers.nsys.metadata import read_metadata
from traceql.readers.nsys.strings import Strings
from traceql.readers.nsys.tables import Export, Query, open_export, select
from traceql.readers.source import Source
from traceql.readers.timing import without_impossible_times
from traceql.model.recording import Recording
from traceql.model.frames import GPU_FRAMES, LAUNCH_SHAPE
from traceql.model.wording import listing, size

_TIMES = {"start_ns": "start", "end_ns": "end"}
_ON_GPU = _TIMES | {"process": "globalPid", "device": "deviceId", "stream": "streamId", "correlation": "correlationId"}
_ON_HOST = _TIMES | {"thread": "globalTid"}
_SHAPE = {name: name[:-2] + name[-1].upper() for name in LAUNCH_SHAPE}
_API_CALL = _ON_HOST | {"correlation": "correlationId", "name_id": "nameId"}
_TABLES = {
    **dict.fromkeys(KERNEL_TABLES, ("kernels", _ON_GPU)),
    "CUPTI_ACTIVITY_KIND_MEMCPY": (
        "copies",
        _ON_GPU | {"bytes": "bytes", "kind": "copyKind", "source": "srcKind", "target": "dstKind"},
    ),
    "CUPTI_ACTIVITY_KIND_MEMSET": ("memsets", _ON_GPU | {"bytes": "bytes"}),
    "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": ("graphs", _ON_GPU),
    "CUPTI_ACTIVITY_KIND_RUNTIME": ("api_calls", _API_CALL),
    "CUPTI_ACTIVITY_KIND_DRIVER": ("api_calls", _API_CALL),
    "NVTX_EVENTS": ("ranges", _ON_HOST | {"name_id": "textId"}),
    "CUDA_GPU_MEMORY_USAGE_EVENTS": (
        "memory",
        {"time_ns": "start", "process": "globalPid", "device": "deviceId", "bytes": "bytes"}
        | {"kind": "memKind", "freed": "memoryOperationType"},
    ),
}
_NVTX_RANGES = (59, 60, 70, 71)  # push/pop and start/end, live or imported from NVTXT
_COPY_KINDS = {
    **dict.fromkeys((1, 3, 11), "h2d"),
    **dict.fromkeys((2, 4, 12), "d2h"),
    **dict.fromkeys((5, 6, 7, 8), "d2d"),
    **{9: "h2h", 10: "p2p", 13: "d2d"},
}
_MEMORY_KINDS = {0: "Pageable", 1: "Pinned", 2: "Device", 3: "Array", 4: "Managed", 5: "Device", 6: "Managed"}
_OPERATOR_SUFFIX = r"(?s), (seq|op_id|sizes|input_op_ids) = .*$"
_OPERATOR = r"^([a-z_][a-z0-9_]*::\w+(\.\w+)?$|autograd::|torch::|record_param_comms|[a-z]+_$)|Backward\d*$"


def build_recording(source: Source, database: Path, *, launch_shapes: bool) -> Recording:
    with open_export(database) as export:
        frames = _read_tables(export, source, launch_shapes)
        strings = Strings(export, frames.values())
        meta = read_metadata(export)
    frames = {name: _FINISH[name](frames.pop(name), strings) for name in list(frames)}
    frames |= _with_owners(frames)
    if "ranges" in frames:
        frames["ranges"], frames["ops"] = _split_operators(frames["ranges"])
    frames, meta.untimed = without_impossible_times(frames, may_start_early=True)
    meta.lost_bytes = is_cut_off(database)
    meta.damage = source.damage + ([f"the file is cut off, {size(meta.lost_bytes)} short"] if meta.lost_bytes else [])
    if export.broken:
        meta.damage.append(f"rows of {listing(sorted(export.broken), 2)} cannot be read")
    return Recording.of(source.path, meta, frames)


def _with_owners(frames: dict[str, pl.DataFrame]) -> dict[str, pl.DataFrame]:
    """GPU rows that name no process, as page migrations may not, belong to the one that called CUDA if it is alone."""
    unowned = [name for name in GPU_FRAMES if name in frames and frames[name]["pid"].min() == 0]
    callers = frames["api_calls"]["pid"].unique() if unowned and "api_calls" in frames else pl.Series()
    return {
        name: frames[name].with_columns(pl.col("pid").replace(0, callers[0])) for name in unowned if len(callers) == 1
    }


def _query(table: sa.TableClause, frame: str, columns: dict[str, str], launch_shapes: bool) -> Query:
    if frame == "kernels":
        name = next((column for column in ("demangledName", "shortName") if column in table.c), "name")
        columns = columns | {"name_id": name} | (_SHAPE if launch_shapes else {})
    if "start" not in table.c:
        raise TraceError(f"Its table {table.name} has no start times, so it is no nsys export; export it again.")
    query = select(table, columns, ("text",) if frame == "ranges" else ())
    return query.where(table.c["eventType"].in_(_NVTX_RANGES)) if "eventType" in table.c else query


def _read_tables(export: Export, source: Source, launch_shapes: bool) -> dict[str, pl.DataFrame]:
    scans = []
    for name, (frame, columns) in _TABLES.items():
        if (table := export.table(name)) is not None:
            query = _query(table, frame, columns, launch_shapes)
            wanted = [*columns, *(["name_id"] if frame == "kernels" else [])]
            scans += [(frame, wanted, scan) for scan in export.scans(name, query)]
    parts = defaultdict(list)
    pool = ThreadPoolExecutor(min(available_cores(), 8))
    try:
        for done, (frame, part) in enumerate(pool.map(lambda job: (job[0], _narrowed(job[2](), job[1])), scans), 1):
            parts[frame].append(part)
            source.progress(done / len(scans))
    finally:
        pool.shutdown(cancel_futures=True)
    return {frame: _joined(parts.pop(frame)) for frame in list(parts)}


def _joined(batches: list[pl.DataFrame]) -> pl.DataFrame:
    """One chunk a column, made a column at a time. Polars would copy misaligned chunks in every later operation."""
    columns = pl.concat(batches, how="diagonal_relaxed").get_columns()
    batches.clear()
    whole, constants = [], []
    while columns:
        column = columns.pop()
        if (
            column.name in ("pid", "tid", "device", "stream")
            and not column.has_nulls()
            and column.min() == column.max()
        ):
            constants.append(pl.lit(column.min(), column.dtype).alias(column.name))  # kept as a single value
        else:
            whole.append(column.rechunk())
    return pl.DataFrame(whole).with_columns(constants)


def _narrowed(rows: pl.DataFrame, wanted: list[str]) -> pl.DataFrame:
    """Unpack ids and shrink integers batch by batch, so that the wide form is never held whole."""
    rows = rows.with_columns(pl.lit(None, pl.Int64).alias(name) for name in wanted if name not in rows)
    packed = pl.col("thread" if "thread" in rows else "process").fill_null(0)
    rows = rows.with_columns(pid=packed // (1 << 24) % (1 << 24))
    if "thread" in rows:
        rows = rows.with_columns(tid=packed % (1 << 24))
    small = [name for name in ("pid", "tid", "device", "stream", "name_id", *_SHAPE) if name in rows]
    rows = rows.drop("thread", "process", strict=False).with_columns(pl.col(small).cast(pl.Int32, strict=False))
    if "correlation" in rows:
        rows = rows.with_columns(pl.col("correlation").cast(pl.UInt32, strict=False))
    # Copy what is left: any column still in ADBC's memory would keep the whole wide batch alive.
    return rows.with_columns(pl.col(pl.Int64) + 1 - 1, pl.col(pl.String).str.slice(0) + "")


def _copies(rows: pl.DataFrame, _: Strings) -> pl.DataFrame:
    kind = pl.col("kind")
    direction = kind.replace_strict(_COPY_KINDS, default=None, return_dtype=pl.String)
    source, target = (
        pl.col(side).replace_strict(_MEMORY_KINDS, default="Unknown", return_dtype=pl.String)
        for side in ("source", "target")
    )
    label = direction.str.to_uppercase().str.replace("2", "to").fill_null("Unknown")
    host_side = pl.when(direction == "d2h").then("target").when(direction.is_in(["h2d", "h2h"])).then("source")
    unified = kind.is_between(11, 13).fill_null(False)
    places = pl.when(unified).then(pl.lit("Unified")).otherwise(pl.format("{} -> {}", source, target))
    return rows.with_columns(
        name=pl.format("Memcpy {} ({})", label, places),
        direction=direction,
        pinned=pl.when(~unified & host_side.is_in([0, 1])).then(host_side == 1),
        unified=unified,
    )


def _ranges(rows: pl.DataFrame, strings: Strings) -> pl.DataFrame:
    registered = strings.of(rows["name_id"]).cast(pl.String)
    text = pl.coalesce(pl.col("text") if "text" in rows else None, registered, pl.lit(""))
    return rows.with_columns(
        name=text.str.replace(_OPERATOR_SUFFIX, "").cast(pl.Categorical),
        from_torch=text.str.contains(_OPERATOR_SUFFIX),
        has_gradient=text.str.contains(", seq = ", literal=True),
    ).drop("text", strict=False)


def _split_operators(ranges: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """`emit_nvtx` writes operators and `record_function` alike as ranges with an `op_id`."""
    names = Named(ranges.select(pl.col("name").unique()))
    operator_names, aten_names = (names.matching(pattern)["name"].implode() for pattern in (_OPERATOR, "^aten::"))
    name = pl.col("name")
    is_operator = name.is_in(aten_names) | pl.col("has_gradient") | (pl.col("from_torch") & name.is_in(operator_names))
    return ranges.filter(~is_operator), ranges.filter(is_operator).with_columns(kind=pl.lit("operator"))


def _memory(rows: pl.DataFrame, _: Strings) -> pl.DataFrame:
    change = pl.when(pl.col("freed") == 1).then(-pl.col("bytes")).otherwise("bytes")
    rows = rows.sort("time_ns").with_columns(bytes=change, device=pl.when(pl.col("kind") > 1).then("device"))
    return rows.with_columns(allocated_bytes=pl.col("bytes").cum_sum().over("pid", "device"))


def _named(rows: pl.DataFrame, strings: Strings, suffix: str = "") -> pl.DataFrame:
    return rows.with_columns(name=strings.of(rows["name_id"], unknown="<unknown>", without=suffix))


_FINISH: dict[str, Callable[[pl.DataFrame, Strings], pl.DataFrame]] = {
    "kernels": _named,
    "api_calls": lambda rows, strings: _named(rows, strings, suffix=r"_v\d{4,}$"),
    "copies": _copies,
    "memsets": lambda rows, _: rows.with_columns(name=pl.lit("Memset (Device)")),
    "graphs": lambda rows, _: rows.with_columns(name=pl.lit("CUDA graph")),
    "ranges": _ranges,
    "memory": _memory,
}

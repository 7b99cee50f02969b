"""The tables behind the rules, by name. Each function's docstring is its entry in the docs."""

from collections.abc import Callable

import polars as pl

from traceql.analysis import intervals
from traceql.analysis.tree.activity import KIND
from traceql.analysis.steps.host_time import doing_at, gpu_gaps
from traceql.analysis.intervals import END, LENGTH, START
from traceql.analysis.steps.process import Process
from traceql.analysis.trace import Analysis
from traceql.model.names import each, kernel_class, readable_name
from traceql.model.recording import widened

_LONGEST_GAPS = 100
TOTAL = pl.col("total_ns")
BYTES_IN_USE = pl.col("allocated_bytes").fill_null(pl.col("bytes").cum_sum())  # of one device's samples, in order


def _totals(rows: pl.DataFrame, *keys: str) -> pl.DataFrame:
    totals = widened(rows.group_by(keys).agg(count=pl.len(), total_ns=LENGTH.sum()))
    return totals.with_columns(share=TOTAL / TOTAL.sum().clip(1)).sort(-TOTAL, *keys)


def kernels_by_name(analysis: Analysis) -> pl.DataFrame:
    """Time by kernel, with a readable `label` and its `kernel_class`."""
    totals = _totals(analysis.frames["kernels"], "name", "collective")
    by_name = pl.lit(each(kernel_class)(totals["name"]))
    kind = pl.when(pl.col("collective").is_null()).then(by_name).otherwise(pl.lit("collective"))
    return totals.with_columns(
        label=each(readable_name)(totals["name"]), kernel_class=kind, mean_ns=TOTAL // pl.col("count")
    ).select("name", "label", "kernel_class", "collective", "count", "total_ns", "mean_ns", "share")


def kernels_by_class(analysis: Analysis) -> pl.DataFrame:
    """Time by class of kernel: gemm, attention, collective, elementwise and so on, judged by name."""
    totals = kernels_by_name(analysis).group_by("kernel_class").agg(pl.sum("count", "total_ns", "share"))
    return totals.sort(-TOTAL, "kernel_class")


def _launched_in(process: Process, rows: pl.DataFrame, *, or_on_main_thread: bool) -> pl.DataFrame:
    """Each GPU record, named after the innermost of `rows` around its launch."""
    gpu = process.activity.gpu.select(
        START, END, "launch_ns", tid=process.activity.of_launch(process.activity.gpu, "tid")
    )
    rows = rows.select("name", START, END, "tid")
    main = rows.filter(pl.col("tid").eq_missing(process.markers.tid if process.markers else process.pid))
    parts = [gpu.clear().with_columns(name=pl.lit(None, pl.Categorical))]
    for (tid,), records in gpu.partition_by("tid", as_dict=True).items():
        name = intervals.innermost(rows.filter(pl.col("tid").eq_missing(tid)), records["launch_ns"])["name"]
        if or_on_main_thread:  # backward runs on a thread of its own, inside the main thread's range
            name = name.fill_null(intervals.innermost(main, records["launch_ns"])["name"])
        parts.append(records.with_columns(name=name))
    return pl.concat(parts).select("name", START, END)


def gpu_by_operator(analysis: Analysis) -> pl.DataFrame:
    """GPU time by the innermost operator that launched it; null where none did."""
    parts = (
        _launched_in(process, process.activity.frames["ops"].filter(KIND == "operator"), or_on_main_thread=False)
        for process in analysis.processes
    )
    return _totals(pl.concat(parts), "name")


def gpu_by_range(analysis: Analysis) -> pl.DataFrame:
    """GPU time by the innermost range that launched it; null where none did."""
    parts = (
        _launched_in(process, process.activity.frames["ranges"], or_on_main_thread=True)
        for process in analysis.processes
    )
    return _totals(pl.concat(parts), "name")


def launches(analysis: Analysis) -> pl.DataFrame:
    """Each launched GPU record: `latency_ns` from call to start, and the `queue_depth` of its stream at the call."""
    launch = pl.col("launch_ns")
    depth = pl.int_range(pl.len()) - END.sort().search_sorted(launch, "right").cast(pl.Int64)
    parts = []
    for process in analysis.processes:
        rows = process.activity.gpu.drop_nulls(["launch_ns", "end_ns"]).sort(launch, START)
        rows = rows.with_columns(
            pid=pl.lit(process.pid, pl.Int64),
            step=process.step_of(rows["launch_ns"]),
            latency_ns=START - launch,
            queue_depth=depth.clip(lower_bound=0).over("device", "stream"),
            kind=KIND.cast(pl.String),
        )
        parts.append(widened(rows.drop("correlation")))
    return pl.concat(parts)


def gaps(analysis: Analysis) -> pl.DataFrame:
    """The 100 longest GPU gaps in working steps, with what the host was doing in the middle of each."""
    parts = []
    for process in analysis.processes:
        for device in process.activity.devices or [None]:
            rows = gpu_gaps(process, device, process.judged).sort(-LENGTH, START).head(_LONGEST_GAPS)
            rows = rows.with_columns(
                duration_ns=LENGTH,
                pid=pl.lit(process.pid, pl.Int64),
                device=pl.lit(device, pl.Int64),
                step=process.step_at(rows["start_ns"]),
            )
            parts.append(rows.hstack(doing_at(process, rows.select(START + LENGTH // 2).to_series())))
    return pl.concat(parts).sort(-LENGTH, START).head(_LONGEST_GAPS)


def _rate(amount: pl.Expr) -> pl.Expr:
    """Bytes per nanosecond, which is GB/s, over the rows that have both a size and a time."""
    known = amount.is_not_null() & (LENGTH > 0)
    return pl.when(known.any()).then(amount.filter(known).sum() / LENGTH.filter(known).sum())


def _bytes() -> pl.Expr:
    return pl.when(pl.col("bytes").count() > 0).then(pl.sum("bytes"))


def bandwidth(analysis: Analysis) -> pl.DataFrame:
    """Copies by direction and by pinned or pageable host memory, with GB/s while copying."""
    totals = analysis.frames["copies"].group_by("direction", "pinned")
    rows = totals.agg(_bytes(), count=pl.len(), total_ns=LENGTH.sum(), gb_per_s=_rate(pl.col("bytes")))
    return widened(rows).sort(-TOTAL, "direction", "pinned")


def peak_memory(analysis: Analysis) -> pl.DataFrame:
    """The allocator's peaks by device, and when the allocated peak fell."""
    peaks = analysis.frames["memory"].sort("time_ns", maintain_order=True).group_by("pid", "device")
    rows = peaks.agg(
        allocated_bytes=BYTES_IN_USE.max(),
        reserved_bytes=pl.max("reserved_bytes"),
        time_ns=pl.col("time_ns").get(BYTES_IN_USE.arg_max()),
    )
    return widened(rows).sort("pid", "device")


def collective_runs(analysis: Analysis) -> pl.DataFrame:
    rows = analysis.frames["kernels"].drop_nulls("collective")
    return widened(rows.select("collective", "group", "group_size", "bytes", START, END))


def collective_totals(runs: pl.DataFrame) -> pl.DataFrame:
    """From the runs of one rank or of many. The fastest run of a size, on any rank, waited for no one."""
    ranks, kind = pl.col("group_size"), pl.col("collective")
    # The share of a message that crosses each link, as nccl-tests defines bus bandwidth.
    crossing = (
        pl.when(kind == "all_reduce")
        .then(2 * (ranks - 1) / ranks)
        .when(kind.is_in(["all_gather", "reduce_scatter", "all_to_all"]))
        .then((ranks - 1) / ranks)
        .otherwise(1.0)
    )
    waiting = pl.when(pl.col("bytes").is_not_null()).then(LENGTH - LENGTH.min().over(kind, "group", "bytes"))
    origin = [column for column in ("rank", "path") if column in runs]
    groups = runs.with_columns(waiting=waiting).group_by(kind, "group", ranks, *origin)
    totals = groups.agg(
        _bytes(),
        count=pl.len().cast(pl.Int64),
        total_ns=LENGTH.sum(),
        bus_gb_per_s=_rate(pl.col("bytes") * crossing),
        waiting_ns=pl.when(pl.col("waiting").count() > 0).then(pl.sum("waiting")),
    )
    return totals.select(pl.exclude(origin), *origin).sort(*origin, -TOTAL, kind, "group")


def collectives(analysis: Analysis) -> pl.DataFrame:
    """Collectives by kind and group: bus bandwidth, and `waiting_ns` beyond any rank's fastest run of that size."""
    return collective_totals(collective_runs(analysis))


TABLES: dict[str, Callable[[Analysis], pl.DataFrame]] = {
    table.__name__: table
    for table in (
        kernels_by_name,
        kernels_by_class,
        gpu_by_operator,
        gpu_by_range,
        launches,
        gaps,
        bandwidth,
        peak_memory,
        collectives,
    )
}

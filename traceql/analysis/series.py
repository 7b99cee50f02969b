"""Frames small enough to draw, however large the trace."""

import polars as pl

from traceql.analysis import intervals
from traceql.analysis.intervals import END, LENGTH, START
from traceql.analysis.steps.breakdown import PART_COLUMNS
from traceql.analysis.steps.phases import OFFLOAD_PHASES, PHASE
from traceql.analysis.steps.process import Process
from traceql.analysis.steps.tiling import DURATION, IDLE
from traceql.analysis.tables import BYTES_IN_USE
from traceql.analysis.trace import Analysis
from traceql.analysis.tree.activity import IS_COMMUNICATION, IS_COMPUTE, KIND
from traceql.model.names import each, per_name, readable_name
from traceql.model.summary import Finding

_BARS = 16_000
_LANES = 32
_RANGE_DEPTH = 3
_POINTS = 600


def timeline_bars(analysis: Analysis) -> pl.DataFrame:
    """Rows of `lane`, `part`, `name` and times. A crowded lane's rows are merged at screen resolution."""
    parts = [frame for process in analysis.processes for frame in _lanes(process, len(analysis.processes) > 1)]
    lanes = sorted((lane for lane in parts if lane.height), key=intervals.length, reverse=True)[:_LANES]
    lanes.sort(key=lambda lane: (lane["lane"][0].rpartition(": ")[0], "GPU" in lane["lane"][0], lane["lane"][0]))
    budget = _BARS // max(len(lanes), 1)
    drawn = [lane if lane.height <= budget else _merged(lane, analysis.span, min(budget, 2000)) for lane in lanes]
    empty = pl.DataFrame(
        schema={"lane": pl.String, "part": pl.String, "name": pl.String} | dict(intervals.EMPTY.schema)
    )
    return pl.concat([empty, *(lane.select(empty.columns).cast(empty.schema) for lane in drawn)])


def _lanes(process: Process, several: bool) -> list[pl.DataFrame]:
    prefix, lanes = f"pid {process.pid}: " if several else "", []
    ranges = process.activity.frames["ranges"].drop_nulls("end_ns")
    for (tid,), rows in ranges.partition_by("tid", as_dict=True).items():
        rows = rows.with_row_index()
        for depth in range(_RANGE_DEPTH):
            outer = intervals.outermost(rows)
            lanes.append(outer.with_columns(lane=pl.lit(f"{prefix}thread {tid}, level {depth}"), part=pl.lit("range")))
            rows = rows.join(outer, on="index", how="anti")
    if not process.is_log:
        part = pl.when(PHASE.is_in(OFFLOAD_PHASES)).then(pl.lit("offload")).otherwise(PHASE)
        lanes.append(process.phases.with_columns(lane=pl.lit(f"{prefix}host phases"), part=part))
    gpu = process.activity.gpu.drop_nulls("end_ns")
    kinds = ((IS_COMPUTE, "compute"), (IS_COMMUNICATION, "communication"), (KIND == "transfer", "offload"))
    gpu = gpu.with_columns(
        name=per_name(gpu["name"], each(readable_name)),
        part=pl.coalesce(*(pl.when(test).then(pl.lit(name)) for test, name in kinds), pl.lit("other")),
    )
    for (device, stream), rows in gpu.partition_by("device", "stream", as_dict=True).items():
        lanes.append(rows.with_columns(lane=pl.lit(f"{prefix}GPU {device}, stream {stream}")))
    return lanes


def _snapped(rows: pl.DataFrame, span: tuple[int, int], bins: int) -> pl.DataFrame:
    width = max(1, (span[1] - span[0]) // bins)
    return intervals.union(rows.select(START // width * width, (END // width + 1) * width))


def _merged(lane: pl.DataFrame, span: tuple[int, int], bins: int) -> pl.DataFrame:
    pieces = []
    for (part,), rows in sorted(lane.partition_by("part", as_dict=True).items()):
        bars = _snapped(rows, span, bins)
        count = pl.lit(intervals.count_in(rows["start_ns"], bars))
        pieces.append(
            bars.with_columns(lane=pl.lit(lane["lane"][0]), part=pl.lit(part), name=pl.format("{} merged", count))
        )
    return pl.concat(pieces)


def finding_spans(analysis: Analysis, findings: list[Finding]) -> list[tuple[str, int, int]]:
    """Where in time each rule's steps lie."""
    half = analysis.limits.offload_share * DURATION
    concerns = {
        "idle-spin": IDLE,
        "incomplete-capture": pl.col("lost"),
        "offload-dominated": ~IDLE & (pl.col("offload_ns") >= half),
        "host-bound": ~IDLE & (pl.col("gpu_idle_ns") >= half),
        "data-loader": pl.col("data_ns") >= analysis.limits.data_share * DURATION,
        "weight-sync": pl.col("weight_sync_ns") >= analysis.limits.weight_sync_share * DURATION,
        "exposed-communication": pl.col("communication_ns") >= analysis.limits.communication_share * DURATION,
    }
    spans = []
    for rule, concerned in concerns.items():
        pids = {finding.pid for finding in findings if finding.rule == rule}
        rows = intervals.union(*(p.windows.filter(concerned) for p in analysis.processes if p.pid in pids))
        rows = rows if rows.height <= 30 else _snapped(rows, analysis.span, 60)
        spans += [(rule, start, end) for start, end in rows.rows()]
    return spans


def _bucket(height: int) -> pl.Expr:
    return (pl.int_range(pl.len()) // (height // _POINTS + 1)).alias("bucket")


def step_parts(process: Process) -> pl.DataFrame:
    """Each working step's parts; the mean of neighbours if there are many."""
    groups = process.working.group_by(_bucket(process.working.height), maintain_order=True)
    return groups.agg(pl.first("step"), pl.mean(*PART_COLUMNS))


def step_times(process: Process) -> pl.DataFrame:
    """Each step's `duration_ns` and `state`; the longest of neighbours in one state if there are many."""
    flags = (pl.when(flag).then(pl.lit(flag)) for flag in ("idle", "lost", "warmup", "outlier"))
    steps = process.steps.with_columns(_bucket(process.steps.height), state=pl.coalesce(*flags, pl.lit("working")))
    return steps.group_by("bucket", "state", maintain_order=True).agg(pl.first("step"), DURATION.max())


def utilization(analysis: Analysis) -> dict[int | None, pl.DataFrame]:
    """For each device, the `busy` share of equal bins of the capture."""
    first, last = analysis.span
    width = (last - first) // _POINTS + 1
    bins = pl.select(start_ns=pl.int_range(first, max(last, first + 1), width)).with_columns(
        end_ns=(START + width).clip(upper_bound=max(last, first + 1))
    )
    return {
        device: bins.with_columns(busy=intervals.covered(busy, bins) / LENGTH)
        for device, busy in analysis.busy_by_device.items()
    }


def memory_curves(analysis: Analysis) -> pl.DataFrame:
    """The allocator's highest values among neighbouring samples, by device."""
    samples = analysis.frames["memory"].drop_nulls("time_ns").sort("time_ns", maintain_order=True)
    used = BYTES_IN_USE.over("pid", "device")
    groups = samples.with_columns(used, _bucket(samples.height)).group_by(
        "pid", "device", "bucket", maintain_order=True
    )
    return groups.agg(pl.first("time_ns"), pl.max("allocated_bytes", "reserved_bytes"))

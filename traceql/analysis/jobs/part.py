"""A rank's part in its job, made where its file is read: its calls, and what it spends its time on."""

import polars as pl

from traceql.analysis.cost.operators import Signature, call_of, per_signature
from traceql.analysis.replay.events import column
from traceql.analysis.replay.storing import step_columns
from traceql.analysis.steps.host_time import occupations
from traceql.analysis.steps.traced import TracedProcess
from traceql.analysis.timeline import intervals
from traceql.analysis.timeline.intervals import END, LENGTH, START
from traceql.analysis.tree.collectives import batched_peers, working_times
from traceql.analysis.tree.kernel_names import label
from traceql.model.digest import Channel, RankCalls, Spending
from traceql.model.frames import LAUNCH_SHAPE
from traceql.model.names import renamed
from traceql.model.packing import packed
from traceql.vocabulary import host

_KERNELS, HOST_NAMES = 40, 8  # the largest hold nearly all the time, and keep a rank's summary small
_DESCRIBED = {"group": pl.String, "group_ranks": pl.String, "group_size": pl.Int64, "bytes": pl.Int64}
_LINKS = {"source_rank": pl.Int64, "target_rank": pl.Int64, "sequence": pl.Int64, "sends": pl.Boolean}


def calls_of(process: TracedProcess) -> RankCalls | None:
    """A row for each collective, and for each send or receive of a batch. `port` is the kernel's position."""
    rows = process.collectives
    if rows.is_empty():
        return None
    known = (
        (pl.col(name).cast(dtype) if name in rows else pl.lit(None, dtype)).alias(name)
        for name, dtype in (_DESCRIBED | _LINKS).items()
    )
    step = process.step_of(rows["launch_ns"]).fill_null(process.step_at(rows["start_ns"]))
    rows = rows.select(START, END, pl.col("collective").cast(pl.String), *known, step=step, port=pl.int_range(pl.len()))
    peer, is_pair = pl.coalesce("target_rank", "source_rank"), pl.col("collective") == "send_recv"
    rows = rows.with_columns(
        peer=peer, sends=pl.when(peer.is_not_null()).then(pl.col("target_rank").is_not_null()).otherwise("sends")
    )
    named = batched_peers(process.activity, process.collectives).join(
        rows.filter(is_pair, peer.is_null()), on="port", how="semi"
    )
    rows = rows.join(named, on="port", how="left", suffix="_named", maintain_order="left_right").with_columns(
        pl.coalesce("peer", "peer_named"), sends=pl.when(is_pair).then(pl.coalesce("sends_named", "sends"))
    )
    # A described group's calls come in one order on all its ranks. Otherwise only those of one kind and size do.
    is_described, is_uneven = pl.col("group").is_not_null(), pl.col("collective").is_in(["all_to_all", "send_recv"])
    keys = rows.select(
        "group",
        "group_ranks",
        "group_size",
        kind=pl.when(is_pair | ~is_described).then("collective"),
        bytes=pl.when(~is_described & ~is_uneven).then("bytes"),
        peer="peer",
        sends="sends",
        own="own",
    )
    channels, kinds = keys.unique(maintain_order=True), rows["collective"].unique(maintain_order=True)
    channel = keys.join(channels.with_row_index(), on=keys.columns, nulls_equal=True, maintain_order="left")
    first, steps = rows["start_ns"].min() or 0, process.windows
    arrays = {
        "start": column(rows.select(START - first), "start_ns"),
        "length": column(rows.select(length=LENGTH), "length"),
        "channel": column(channel, "index"),
        "kind": rows["collective"].cast(pl.Enum(kinds)).to_physical().to_numpy(),
        "bytes": column(rows.select(pl.col("bytes").fill_null(_operand_bytes(process).gather(rows["port"]))), "bytes"),
        **{name: column(rows, name) for name in ("sequence", "step", "port")},
        "in_all_to_all": _in_all_to_all(process).gather(rows["port"]).to_numpy(),
        "step_end": column(steps.select(END - first), "end_ns"),
        "step_number": column(
            steps.select(number=pl.col("name").str.extract(host.STEP_NUMBER).cast(pl.Int64)), "number"
        ),
    } | step_columns(process)
    described = [Channel(*row) for row in channels.with_columns(pl.col("group", "group_ranks").str.head(200)).rows()]
    on_host = process.collectives["row"].has_nulls()
    return RankCalls(packed(arrays), described, kinds.to_list(), first, on_host)  # type: ignore[arg-type]


def _in_all_to_all(process: TracedProcess) -> pl.Series:
    """For each collective, whether the program called an all-to-all, which NCCL runs as sends and receives."""
    calls = process.collectives
    if not (is_pair := calls["collective"] == "send_recv").any():
        return is_pair.fill_null(False)
    around = intervals.union(process.activity.annotations("(?i)all_?(to|2)_?all"))
    return (is_pair & intervals.within(around, calls["launch_ns"])).fill_null(False)


def _operand_bytes(process: TracedProcess) -> pl.Series:
    """For each collective, the largest input of its operator. An engine's own collectives state no size but that."""
    calls = process.collectives
    if calls["row"].has_nulls() or not calls["bytes"].has_nulls() or not process.tree.code["input_dims"].count():
        return pl.Series([None] * calls.height, dtype=pl.Int64)

    def largest(signature: Signature) -> tuple[int | None]:
        call = call_of(signature)
        return (max((call.moved((at,), 0, at) or 0 for at in call.tensors if call.dims[at]), default=None),)

    return per_signature(process.tree.code[calls["row"]], largest, {"bytes": pl.Int64})["bytes"]


def spending_of(process: TracedProcess, steps: pl.DataFrame) -> Spending:
    """For each step. Without a GPU, operators stand for kernels."""
    count, span = max(steps.height, 1), process.host_time_of(steps)
    if not process.activity.has_launched_work:
        working = intervals.intersect(working_times(process.activity, process.threads), span)
        other = intervals.subtract(span, intervals.union(working, process.host_parts["communication"]))
        return Spending(
            {"operators": (1, intervals.length(working) / count)}, _host_names(process, other, count), False
        )
    kernels = process.kernels_of(steps).filter(pl.col("kind") == "kernel")
    grid = process.frames["kernels"].select(LAUNCH_SHAPE[:3])[kernels["row"]]
    shape = pl.concat_str(pl.col("input_dims", *grid.columns).cast(pl.String), separator=" ", ignore_nulls=True)
    rows = kernels.hstack(grid).select(
        LENGTH.alias("ns"), shape=shape, name=renamed(kernels["name"], label).cast(pl.String)
    )
    totals = rows.group_by(key=pl.format("{}\n{}", "name", pl.col("shape").str.head(100))).agg(
        pl.len() / count, pl.sum("ns") / count
    )
    largest = totals.sort("ns", "key", descending=True).head(_KERNELS).rows()
    host_names = _host_names(process, intervals.subtract(span, intervals.union(process.activity.blocking_calls)), count)
    return Spending({key: (runs, ns) for key, runs, ns in largest}, host_names, bool((rows["shape"] != "").any()))


def _host_names(process: TracedProcess, times: pl.DataFrame, steps: int) -> dict[str, float]:
    total_ns = intervals.length(times)
    return {name[:120]: share * total_ns / steps for name, share in occupations(process, times)[:HOST_NAMES]}

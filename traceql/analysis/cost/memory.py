"""Which allocations were alive when, and who made them."""

import polars as pl

from traceql.analysis.steps.traced import TracedProcess

BYTES = pl.col("bytes")
BYTES_IN_USE = pl.col("allocated_bytes").fill_null(BYTES.cum_sum())  # of one device's samples, in order
HOLDER = ("operator", "module", "function")
NO_OPERATOR = "(no operator)"  # keeps such blocks apart from those allocated before the capture


def samples_of(process: TracedProcess) -> pl.DataFrame:
    """In order, with `sample` and `in_use`. Host memory counts only where there are no samples of a GPU's."""
    samples = process.frames["memory"].drop_nulls("time_ns").sort("time_ns", maintain_order=True)
    samples = samples.drop_nulls("device") if samples["device"].count() else samples
    return samples.with_row_index("sample").with_columns(in_use=BYTES_IN_USE.over("device"))


def blocks_of(process: TracedProcess, samples: pl.DataFrame) -> pl.DataFrame:
    """Each allocation with its holder, and the sample and time at which it was `freed`, if it was."""
    following = {"freed": "sample", "freed_ns": "time_ns"}
    rows = samples.drop_nulls("address").with_columns(
        pl.col(column).shift(-1).over("device", "address").alias(name) for name, column in following.items()
    )
    rows = rows.filter(BYTES > 0)
    code = process.tree.code_at(rows["tid"], rows["time_ns"]).select(HOLDER[1:])
    operator = process.tree.operator_behind(rows["tid"], rows["time_ns"]).cast(pl.String).fill_null(NO_OPERATOR)
    return rows.with_columns(code.cast(pl.String)).with_columns(operator=operator)


def at_peak(process: TracedProcess) -> pl.DataFrame:
    samples = samples_of(process)
    peaks = (
        samples.drop_nulls("in_use")
        .group_by("device")
        .agg(peak=pl.col("sample").get(pl.col("in_use").arg_max()), total=pl.max("in_use"))
    )
    blocks = blocks_of(process, samples).join(peaks, on="device", nulls_equal=True)
    alive = blocks.filter(pl.col("sample") <= pl.col("peak"), (pl.col("freed") > pl.col("peak")).fill_null(True))
    held = alive.group_by("device", *HOLDER).agg(BYTES.sum(), count=pl.len())
    known = held.group_by("device").agg(BYTES.sum())
    before = peaks.join(known, on="device", how="left", nulls_equal=True).select(
        "device", bytes=pl.col("total") - BYTES.fill_null(0)
    )
    rows = pl.concat([held, before.filter(BYTES != 0)], how="diagonal_relaxed")
    return rows.with_columns(pid=pl.lit(process.pid, pl.Int64)).sort("device", -BYTES, *HOLDER)

"""The one place where a GPU record is joined to the call that launched it."""

import polars as pl

from traceql.model.names import Named
from traceql.vocabulary import host

_BATCH_ROWS = 500_000  # bounds the memory of a look-up
_FAR_NEARER = 1000
CORRELATION = pl.col("correlation")


def launch_rows(api_calls: Named, records: pl.DataFrame) -> pl.Series:
    """For each record, the position of its launch among the calls; null if that was not recorded."""
    submits = pl.lit(api_calls.mask(host.SUBMISSION)) & (CORRELATION > 0)
    rows = api_calls.frame.select(pl.arg_where(submits)).to_series().alias("launch")
    if rows.is_empty():
        return rows.clear(records.height)
    known = api_calls.frame["correlation"].gather(rows)
    if not known.is_sorted():
        order = known.arg_sort()
        known, rows = known.gather(order), rows.gather(order)
    wanted = records["correlation"].cast(known.dtype, strict=False)
    if (known.slice(1) == known.slice(0, len(known) - 1)).any():
        calls = pl.DataFrame([known, rows, api_calls.frame["start_ns"].gather(rows).alias("call_ns")])
        return _nearest_earlier(calls, pl.DataFrame([wanted, records["start_ns"]]))

    def look_up(batch: pl.Series) -> pl.Series:
        # Records come roughly in launch order, so each batch needs only a stretch of the calls.
        low, high = batch.to_frame().select(low=pl.all().min(), high=pl.all().max()).fill_null(0).row(0)
        first = known.search_sorted(int(low), "left")
        near = known.slice(first, known.search_sorted(int(high), "right") - first).rechunk()
        index = near.search_sorted(batch, "left")
        index = index.zip_with(index < len(near), index.clear(1))
        found = (near.gather(index) == batch).fill_null(False)
        return rows.slice(first, len(near)).gather(index.zip_with(found, index.clear(1)))

    batches = (wanted.slice(start, _BATCH_ROWS) for start in range(0, len(wanted), _BATCH_ROWS))
    return pl.concat([rows.clear(), *map(look_up, batches)], rechunk=True)


def _nearest_earlier(calls: pl.DataFrame, records: pl.DataFrame) -> pl.Series:
    """Where ids repeat. A GPU clock that is a little early puts a record just before its call, so that counts too."""
    calls = calls.with_columns(pl.col("call_ns").fill_null(0)).sort("call_ns")
    rows = records.with_row_index().with_columns(pl.col("start_ns").fill_null(0)).sort("start_ns")
    for strategy, suffix in (("backward", ""), ("forward", "_later")):
        rows = rows.join_asof(
            calls,
            left_on="start_ns",
            right_on="call_ns",
            by="correlation",
            strategy=strategy,  # type: ignore[arg-type]
            suffix=suffix,
            check_sortedness=False,
        )
    since, until = pl.col("start_ns") - pl.col("call_ns"), pl.col("call_ns_later") - pl.col("start_ns")
    launch = pl.when(since.is_null() | (until < since // _FAR_NEARER)).then("launch_later").otherwise("launch")
    return rows.sort("index").select(launch=launch).to_series()

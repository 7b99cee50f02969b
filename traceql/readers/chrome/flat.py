"""For formats that borrow Chrome's JSON and not Kineto's categories: all events as one table, and links by flow."""

from collections.abc import Mapping
from typing import Literal

import polars as pl

from traceql.model.frames import GPU_FRAMES
from traceql.model.metadata import Metadata
from traceql.model.recording import Recording
from traceql.readers.chrome.fields import Decoding, Field
from traceql.readers.chrome.layout import Document
from traceql.readers.chrome.lines import Batch, batches
from traceql.readers.chrome.pairs import close_pairs
from traceql.readers.chrome.pool import decoder_for
from traceql.readers.source import Source
from traceql.readers.timing import from_zero

PHASE, START = pl.col("phase"), pl.col("start_ns")


class FlatTrace:
    """`spans` have the given fields, their category as `kind`, and the names of their `process` and `thread`."""

    def __init__(self, source: Source, format_name: str, fields: tuple[Field, ...]) -> None:
        fields = (Field("label", "name", "text"), *fields)
        # These profilers close their arrays, so an open one is cut off.
        document = Document(source, Decoding((("events", fields),)), may_be_unclosed=False)
        with decoder_for(document) as decode:
            parts = [rows for _, rows in batches(document.decoding, document.lines(decode))]
        events = pl.concat(parts or [Batch("events", fields).take()]).with_columns(
            pl.col("phase", "kind").cast(pl.String)
        )
        spans, halves = events.filter(PHASE == "X"), events.filter(PHASE.is_in(["B", "E"]))
        spans = pl.concat([spans, close_pairs(halves)]) if halves.height else spans
        for name, keys in (("process", ["pid"]), ("thread", ["pid", "tid"])):
            names = events.filter(PHASE == "M", pl.col("name") == f"{name}_name").unique(keys, keep="last")
            spans = spans.join(
                names.select(*keys, pl.col("label").cast(pl.String).alias(name)),
                on=keys,
                how="left",
                maintain_order="left",
            )
        self.spans = spans.with_columns(pl.col("process", "thread").fill_null("")).with_row_index("row")
        self.flows = events.filter(PHASE.is_in(["s", "t", "f"])).drop_nulls(["id", "start_ns"])
        self._path = source.path
        self.meta = Metadata(
            format=format_name,
            damage=document.damage(),
            lost_events=document.lost_events,
            lost_bytes=document.lost_bytes,
        )

    def linked(self, category: str, calls: pl.DataFrame, work: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Both with a `correlation`, from the flows that start in a call and end at a piece of work."""
        flows = self.flows.filter(pl.col("kind") == category).select("id", "phase", "pid", "tid", START).sort(START)

        def rows_at(ends: pl.DataFrame, rows: pl.DataFrame, strategy: Literal["backward", "nearest"]) -> pl.DataFrame:
            rows = rows.select("row", "pid", "tid", START).drop_nulls().sort(START)
            on_track = ends.join_asof(rows, on="start_ns", by=["pid", "tid"], strategy=strategy, check_sortedness=False)
            # rocprof's flows name the process only.
            in_process = ends.join_asof(
                rows.drop("tid"), on="start_ns", by="pid", strategy=strategy, check_sortedness=False
            )
            return ends.select("id", row=on_track["row"].fill_null(in_process["row"]))

        sources = rows_at(flows.filter(PHASE == "s"), calls, "backward").select(
            "id", correlation=pl.col("row").cast(pl.Int64) + 1
        )
        links = (
            rows_at(flows.filter(PHASE != "s"), work, "nearest")
            .join(sources.unique("id"), on="id")
            .unique("row", keep="first")
        )
        calls = calls.with_columns(correlation=pl.col("row").cast(pl.Int64) + 1)
        return calls, work.join(links.select("row", "correlation"), on="row", how="left", maintain_order="left")

    def recording(self, frames: Mapping[str, pl.DataFrame]) -> Recording:
        """Of one process, that with the most host events."""
        hosts = pl.concat(frame["pid"] for name, frame in frames.items() if name not in GPU_FRAMES)
        pid = hosts.filter(hosts > 0).mode().min() or 0
        owned = {name: frame.with_columns(pid=pl.lit(pid, pl.Int64)) for name, frame in frames.items() if frame.height}
        return Recording.of(self._path, self.meta, from_zero(owned, self.meta)[0])

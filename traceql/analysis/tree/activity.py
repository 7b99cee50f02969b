"""One process's events, with each GPU record tied to the call that launched it."""

from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate

import polars as pl

from traceql.analysis import intervals
from traceql.analysis.intervals import END, START
from traceql.analysis.lexicon import Lexicon
from traceql.model.names import Named
from traceql.model.frames import EVENT_FRAMES, GPU_FRAMES
from traceql.vocabulary import host

WORK = pl.Enum(["kernel", "collective", "graph", "memset", "device_copy", "peer_copy", "transfer", "host_copy"])
KIND = pl.col("kind")
IS_LAUNCHED_WORK = KIND.is_in(["kernel", "collective", "graph"])
IS_COMPUTE = KIND.is_in(["kernel", "graph", "memset", "device_copy"])
IS_COMMUNICATION = KIND.is_in(["collective", "peer_copy"])
_BATCH_ROWS = 500_000  # bounds the memory of a look-up
_COPY_KINDS = {"d2d": "device_copy", "p2p": "peer_copy", "h2d": "transfer", "d2h": "transfer", "h2h": "host_copy"}


class Activity:
    def __init__(self, frames: Mapping[str, pl.DataFrame], lexicon: Lexicon) -> None:
        self.frames = frames
        self.lexicon = lexicon
        self.api_calls = Named(frames["api_calls"])
        self.ranges = Named(frames["ranges"])
        self.ops = Named(frames["ops"])

    def annotations(self, pattern: str, *, unless: str | None = None) -> pl.DataFrame:
        """Ranges, operators and Python calls by name."""
        found = (named.matching(pattern, unless=unless) for named in (self.ranges, self.ops))
        return pl.concat([rows.select("name", START, END, "tid") for rows in found], how="vertical_relaxed")

    @cached_property
    def span(self) -> tuple[int, int] | None:
        return intervals.hull(*(self.frames[name] for name in EVENT_FRAMES))

    @cached_property
    def gpu(self) -> pl.DataFrame:
        """Every GPU record, in the order of `GPU_FRAMES`, with its `kind` and `launch_ns`."""
        kinds = {
            "kernels": pl.when(pl.col("collective").is_null()).then(_kind("kernel")).otherwise(_kind("collective")),
            "copies": pl.col("direction").cast(pl.String).replace_strict(_COPY_KINDS, default="device_copy").cast(WORK),
            "memsets": _kind("memset"),
            "graphs": _kind("graph"),
        }
        columns = ("name", "start_ns", "end_ns", "device", "stream", "correlation")
        parts = [self.frames[name].select(*columns, kind=kinds[name]) for name in GPU_FRAMES]
        parts = [part for part in parts if part.height] or parts
        launched = self.of_launch(
            pl.concat([part.select("correlation") for part in parts], how="vertical_relaxed"), "start_ns"
        )
        offsets = accumulate((part.height for part in parts), initial=0)
        timed = (
            part.with_columns(launch_ns=launched.slice(at, part.height).rechunk())
            for part, at in zip(parts, offsets, strict=False)
        )
        return pl.concat(timed, how="vertical_relaxed")

    def of_launch(self, records: pl.DataFrame, column: str) -> pl.Series:
        """For each GPU record, a column of the call that launched it; null if that was not recorded."""
        calls = self.api_calls.matching(host.SUBMISSION, columns=["correlation", column])
        if not calls.select((pl.col("correlation") > 0).fill_null(False).all()).item():
            calls = calls.filter(pl.col("correlation") > 0)
        if calls.is_empty():
            return calls[column].clear(records.height)
        if not calls["correlation"].is_sorted():
            calls = calls.sort("correlation", maintain_order=True)
        known, values = calls["correlation"], calls[column]

        def look_up(wanted: pl.Series) -> pl.Series:
            # Records come roughly in launch order, so each batch needs only a stretch of the calls.
            low, high = wanted.to_frame().select(low=pl.all().min(), high=pl.all().max()).fill_null(0).row(0)
            first = known.search_sorted(int(low), "left")
            count = known.search_sorted(int(high), "right") - first
            near = known.slice(first, count).rechunk()
            index = near.search_sorted(wanted, "left")
            index = index.zip_with(index < count, index.clear(1))
            found = (near.gather(index) == wanted).fill_null(False)
            return values.slice(first, count).gather(index.zip_with(found, index.clear(1)))

        batches = records.select(pl.col("correlation").cast(known.dtype)).iter_slices(_BATCH_ROWS)
        return pl.concat([values.clear(), *(look_up(batch.to_series()) for batch in batches)])

    @cached_property
    def devices(self) -> list[int | None]:
        """Those that ran kernels; failing that, any with a record."""
        working = self.gpu.lazy().filter(IS_LAUNCHED_WORK).select(pl.col("device").unique()).collect()["device"]
        return (working if len(working) else self.gpu["device"].unique()).sort().to_list()

    def on_device(self, device: int | None, kinds: pl.Expr | None = None) -> pl.DataFrame:
        """The times of one device's records."""
        wanted = pl.col("device").eq_missing(device) & (pl.lit(True) if kinds is None else kinds)
        times, mask = self.gpu.select(START, END), self.gpu.select(wanted).to_series()
        return times if mask.all() else times.filter(mask)

    @cached_property
    def busy_by_device(self) -> dict[int | None, pl.DataFrame]:
        return {device: intervals.union(self.on_device(device)) for device in self.gpu["device"].unique().sort()}

    @cached_property
    def busy(self) -> pl.DataFrame:
        """When any of its devices was."""
        sets = list(self.busy_by_device.values())
        return sets[0] if len(sets) == 1 else intervals.union(*sets)

    @cached_property
    def launch_calls(self) -> pl.DataFrame:
        return self.api_calls.matching(host.LAUNCH, columns=["start_ns", "tid"])

    @cached_property
    def launches(self) -> pl.Series:
        """When it launched kernels and graphs, sorted. Launches during graph capture run nothing and are left out."""
        times = self.launch_calls["start_ns"].drop_nulls()
        if (capturing := self._graph_captures()).height:
            times = times.filter(intervals.containing(capturing, times).is_null())
        return times if times.is_sorted() else times.sort()

    def _graph_captures(self) -> pl.DataFrame:
        begins, ends = (
            self.api_calls.matching(pattern)["start_ns"].drop_nulls().sort().to_list()
            for pattern in (host.BEGIN_GRAPH_CAPTURE, host.END_GRAPH_CAPTURE)
        )
        first, last = self.span or (0, 0)
        if ends and (not begins or ends[0] < begins[0]):
            begins.insert(0, first)
        ends += [last + 1] * (len(begins) - len(ends))
        return intervals.union(pl.DataFrame([begins, ends[: len(begins)]], intervals.EMPTY.schema, orient="col"))

    @cached_property
    def model_ops(self) -> pl.DataFrame:
        """The times of operators that do more than bookkeeping."""
        rows = self.ops.matching("^", unless=host.BOOKKEEPING_OP, columns=["start_ns", "end_ns", "kind"])
        return rows.filter(KIND == "operator").drop("kind")

    @property
    def has_launched_work(self) -> bool:
        return self.frames["kernels"].height + self.frames["graphs"].height > 0

    def has_ops(self, kind: str) -> bool:
        return bool((self.ops.frame["kind"] == kind).any())


def _kind(name: str) -> pl.Expr:
    return pl.lit(name, WORK)

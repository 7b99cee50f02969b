"""One process's events, with each GPU record tied to the call that launched it."""

from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import polars as pl

from traceql.analysis.timeline import intervals
from traceql.analysis.timeline.intervals import END, LENGTH, START
from traceql.analysis.timeline.sets import NULL, sides
from traceql.analysis.tree.corrections import clock_offsets, duplicate_rows, impossible_rows
from traceql.analysis.tree.launches import Launches
from traceql.analysis.tree.lexicon import Lexicon
from traceql.analysis.tree.polling import polling_waits
from traceql.model.frames import GPU_FRAMES, HOST_FRAMES
from traceql.model.limits import CLOCK_OFFSET_US, CLOCK_SKEW_NS, LAUNCH_LATENCY_US
from traceql.model.names import Named, matches
from traceql.model.recording import distinct
from traceql.model.thresholds import Limits
from traceql.vocabulary import host

WORK = pl.Enum(["kernel", "collective", "graph", "memset", "device_copy", "peer_copy", "transfer", "host_copy"])
KIND = pl.col("kind")
IS_KERNEL = KIND.is_in(["kernel", "collective"])
IS_LAUNCHED_WORK = KIND.is_in(["kernel", "collective", "graph"])
IS_COMPUTE = KIND.is_in(["kernel", "graph", "memset", "device_copy"])
IS_COMMUNICATION = KIND.is_in(["collective", "peer_copy"])
IS_COPY = KIND.is_in(["device_copy", "peer_copy", "transfer", "host_copy"])
_COPY_KINDS = {"d2d": "device_copy", "p2p": "peer_copy", "h2d": "transfer", "d2h": "transfer", "h2h": "host_copy"}
_BLOCKED_SHARE = 0.9  # of the launches of long kernels; a setting blocks them all, but clocks can blur a few
_LEAST_BLOCKED_LAUNCHES = 10  # fewer may be first launches, which are slow because they load their modules
_SAMPLED_RECORDS = 50_000  # spread over the trace; a setting that blocks every launch shows in any so many


class Timed(NamedTuple):
    gpu: pl.DataFrame
    impossible: pl.DataFrame  # as recorded
    clock_offsets: dict[int | None, int]
    duplicates: int


class Activity:
    """`frames` have the recorded times; `gpu` and `records` have those that timing uses."""

    def __init__(self, frames: Mapping[str, pl.DataFrame], lexicon: Lexicon, limits: Limits) -> None:
        self.frames = frames
        self.lexicon = lexicon
        self.limits = limits
        self.api_calls = Named(frames["api_calls"])
        self.kernels = Named(frames["kernels"])
        self.ranges = Named(frames["ranges"])
        self.ops = Named(frames["ops"])
        offsets = accumulate((frames[name].height for name in GPU_FRAMES), initial=0)
        self._offsets = dict(zip(GPU_FRAMES, offsets, strict=False))

    def annotations(self, pattern: str, *, unless: str | None = None, calls: bool = False) -> pl.DataFrame:
        """Ranges, operators and Python calls by name; with `calls`, API calls too."""
        searched = (self.ranges, self.ops, self.api_calls) if calls else (self.ranges, self.ops)
        sources = [named for named in searched if named.has(pattern)] or [self.ranges]
        found = [
            named.matching(pattern, unless=unless, columns=["name", "start_ns", "end_ns", "tid"]) for named in sources
        ]
        found = [rows for rows in found if rows.height] or found[:1]
        return pl.concat(found, how="vertical_relaxed") if found[1:] else found[0]

    @cached_property
    def unlinked(self) -> pl.DataFrame:
        """Kernels and graphs with no recorded launch, less those that were queued before the capture began."""
        if not self.gpu["launch"].has_nulls():
            return intervals.EMPTY
        is_unlinked = pl.col("launch").is_null()
        is_backlog = START < START.filter(~is_unlinked).min().over("device", "stream")
        work = self.gpu.lazy().filter(IS_LAUNCHED_WORK)
        return work.filter(is_unlinked, ~is_backlog.fill_null(False)).select(START, END).collect()

    @cached_property
    def unlinked_share(self) -> float:
        """Of kernel time."""
        if self.unlinked.is_empty():
            return 0
        return intervals.length(self.unlinked) / max(intervals.length(self.gpu.filter(IS_LAUNCHED_WORK)), 1)

    @cached_property
    def span(self) -> tuple[int, int] | None:
        return intervals.hull(self.gpu, *(self.frames[name] for name in HOST_FRAMES))

    @cached_property
    def timed(self) -> Timed:
        kinds = {
            "kernels": pl.when(pl.col("collective").is_null()).then(_kind("kernel")).otherwise(_kind("collective")),
            "copies": pl.col("direction").cast(pl.String).replace_strict(_COPY_KINDS, default="device_copy").cast(WORK),
            "memsets": _kind("memset"),
            "graphs": _kind("graph"),
        }
        launches, parts = Launches(self.api_calls), []
        for name in [name for name in GPU_FRAMES if self.frames[name].height] or ["kernels"]:
            launch = launches.rows_for(self.frames[name])
            of_frame = self.frames[name].select("name", START, END, "device", "stream", kind=kinds[name])
            launch_ns = self.api_calls.frame["start_ns"][launch]
            if launch_ns.equals(self.launch_starts):  # each ran in turn, so one copy serves both
                launch_ns = self.launch_starts
            parts.append(of_frame.with_columns(launch=launch, launch_ns=launch_ns))
        gpu = pl.concat(parts, how="vertical_relaxed")  # shares the frames' memory
        if offsets := clock_offsets(gpu, CLOCK_OFFSET_US(self.limits) * 1000):
            shift = pl.sum_horizontal(pl.col("device").eq_missing(device) * ns for device, ns in offsets.items())
            gpu = gpu.with_columns(START + shift, END + shift)
        impossible = gpu[rows := impossible_rows(gpu)]
        duplicates = duplicate_rows(gpu)
        if len(rows := pl.concat([rows, duplicates])):
            gpu = gpu.with_columns(gpu["end_ns"].clone().scatter(rows, None))
        return Timed(gpu, impossible, offsets, len(duplicates))

    @property
    def gpu(self) -> pl.DataFrame:
        """Every GPU record, in the order of `GPU_FRAMES`, with its `kind`, and its call as `launch` and `launch_ns`."""
        return self.timed.gpu

    def part_of(self, name: str, by_record: pl.DataFrame) -> pl.DataFrame:
        """One GPU frame's share of a table that has a row for each row of `gpu`."""
        return by_record.slice(self._offsets[name], self.frames[name].height)

    def records(self, name: str) -> pl.DataFrame:
        """A GPU frame with the times that timing uses, and `launch_ns`."""
        return self.frames[name].with_columns(self.part_of(name, self.gpu).select(START, END, "launch_ns"))

    def of_launch(self, column: str, records: pl.DataFrame | None = None) -> pl.Series:
        """For rows of `gpu`, a column of the call that launched each."""
        return self.api_calls.frame[[column]][(self.gpu if records is None else records)["launch"]].to_series()

    @cached_property
    def devices(self) -> list[int | None]:
        """Those that ran kernels; failing that, any with a record."""
        if len(self.busy_by_device) < 2:
            return list(self.busy_by_device)
        working = self.gpu.lazy().filter(IS_LAUNCHED_WORK).select(pl.col("device").unique()).collect()["device"]
        return working.sort().to_list() or list(self.busy_by_device)

    def on_device(self, device: int | None, kinds: pl.Expr | None = None) -> pl.DataFrame:
        """The times of one device's records."""
        wanted = [] if kinds is None else [kinds]
        wanted += [] if self._all_devices == [device] else [pl.col("device").eq_missing(device)]
        return (
            self.gpu.lazy().filter(wanted).select(START, END).collect() if wanted else self.gpu[["start_ns", "end_ns"]]
        )

    @cached_property
    def _all_devices(self) -> list[int | None]:
        return distinct(self.gpu, "device")

    @cached_property
    def busy_by_device(self) -> dict[int | None, pl.DataFrame]:
        return {device: intervals.union(self.on_device(device)) for device in self._all_devices}

    @cached_property
    def busy(self) -> pl.DataFrame:
        """When any of its devices was."""
        sets = list(self.busy_by_device.values())
        return sets[0] if len(sets) == 1 else intervals.union(*sets)

    @cached_property
    def launch_starts(self) -> pl.Series:
        """When each call that launches a kernel or a graph began."""
        starts = self.api_calls.matching(host.LAUNCH, columns=["start_ns"]).to_series()
        return starts.rechunk()  # or each search among them would copy them

    @cached_property
    def launches(self) -> pl.Series:
        """When it launched kernels and graphs, sorted. Launches during graph capture run nothing and are left out."""
        times = self.launch_starts.drop_nulls() if self.launch_starts.has_nulls() else self.launch_starts
        if self.graph_captures.height:
            times = times.filter(~intervals.within(self.graph_captures, times))
        return times if times.is_sorted() else times.sort()

    def launch_calls_in(self, span: pl.DataFrame) -> pl.DataFrame:
        """The calls that hand the GPU its work, and share some time with a set of times."""
        calls = intervals.overlapping(self.api_calls.frame[["name", "start_ns", "end_ns"]], span)
        return Named(calls).matching(host.LAUNCH)

    @cached_property
    def graph_captures(self) -> pl.DataFrame:
        """The set of times at which a graph was being built."""
        if not self.api_calls.has(f"{host.BEGIN_GRAPH_CAPTURE}|{host.END_GRAPH_CAPTURE}"):
            return intervals.EMPTY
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
    def blocking_copies(self) -> pl.DataFrame:
        """The copies whose call waited for them: `row` in `gpu`, `launch`, and whether it `is_upload`.

        An upload's call returns once its source may be reused, and a download's once it is over. A quick call on
        pinned memory only happens to return after its copy.
        """
        copies = self.part_of("copies", self.gpu).with_row_index("row", self._offsets["copies"])
        if copies.height:
            copies = copies.filter(IS_COPY & ~IS_COMPUTE, pl.col("launch").is_not_null())
        names, returned = Named(copies), intervals.array(self.of_launch("end_ns", copies))
        (starts, ends), is_upload = sides(copies), names.flags(host.UPLOAD)
        may_block = names.flags("Pageable") | (returned - starts > LAUNCH_LATENCY_US(self.limits) * 1000)
        may_block |= matches(self.of_launch("name", copies), host.BLOCKING_COPY).to_numpy()
        blocks = may_block & (ends != NULL) & (returned + CLOCK_SKEW_NS >= np.where(is_upload, starts, ends))
        return intervals.rows_where(copies[["row", "launch"]].hstack([pl.Series("is_upload", is_upload)]), blocks)

    @cached_property
    def launches_block(self) -> bool:
        """Whether a launch returns only once its kernel is over, as with CUDA_LAUNCH_BLOCKING=1.

        Only long kernels can tell: a short one may be over first by chance. A launch that waits for room in the queue
        is long too, but returns well before its own kernel ends.
        """
        latency_ns = LAUNCH_LATENCY_US(self.limits) * 1000
        is_telling = IS_LAUNCHED_WORK & (LENGTH > latency_ns) & pl.col("launch").is_not_null()
        sample = self.gpu[["kind", "start_ns", "end_ns", "launch", "launch_ns"]]
        kernels = sample.gather_every(sample.height // _SAMPLED_RECORDS + 1).filter(is_telling)
        if kernels.height < _LEAST_BLOCKED_LAUNCHES:
            return False
        (starts, ends), called = sides(kernels), intervals.array(kernels["launch_ns"])
        returned = intervals.array(self.of_launch("end_ns", kernels))
        was_awaited = (returned > called + (ends - starts)) & (returned > ends - latency_ns)
        return bool(was_awaited.mean() >= _BLOCKED_SHARE)

    @cached_property
    def blocking_launches(self) -> pl.DataFrame:
        """The launch calls, if they wait for their kernels."""
        calls = self.api_calls.frame[["name", "start_ns", "end_ns", "tid"]]
        if not self.launches_block:
            return calls.clear()
        return calls[self.gpu.filter(IS_LAUNCHED_WORK)["launch"].drop_nulls().unique().sort()]

    @cached_property
    def polling(self) -> pl.DataFrame:
        """The stretches in which a thread waited for a communication kernel with no call to show for it."""
        if not self.frames["kernels"]["collective"].count():
            return self.api_calls.frame[["name", "start_ns", "end_ns", "tid"]].clear()
        collectives = self.gpu.lazy().filter(KIND == "collective").select("name", END, "launch").drop_nulls()
        return polling_waits(collectives.collect(), self.api_calls.frame)

    @cached_property
    def blocking_calls(self) -> pl.DataFrame:
        """Calls that wait for the GPU: by name, those of `blocking_copies`, `blocking_launches`, and `polling`."""
        calls = self.api_calls.frame[["name", "start_ns", "end_ns", "tid"]]
        named = self.api_calls.matching(host.BLOCKING_CALL, columns=calls.columns)
        copying = Named(calls[self.blocking_copies["launch"]]).matching("^", unless=host.BLOCKING_CALL)
        return pl.concat([named, copying, self.blocking_launches, self.polling]).drop_nulls("end_ns")

    @cached_property
    def model_ops(self) -> pl.DataFrame:
        """The times of operators that do more than bookkeeping."""
        rows = self.ops.matching("^", unless=host.BOOKKEEPING_OP, columns=["start_ns", "end_ns", "kind"])
        return rows.filter(KIND == "operator").drop("kind")

    @property
    def has_launched_work(self) -> bool:
        return self.frames["kernels"].height + self.frames["graphs"].height > 0

    @property
    def has_stacks(self) -> bool:
        return self.ops.has(host.PYTHON_FUNCTION)

    @cached_property
    def op_kinds(self) -> set[str]:
        return set(self.ops.frame["kind"].unique().drop_nulls())


def _kind(name: str) -> pl.Expr:
    return pl.lit(name, WORK)

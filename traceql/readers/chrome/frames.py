"""Parse decoded lines into frames."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain

import polars as pl

from traceql.model.names import each, per_name
from traceql.readers.chrome.events import COLLECTIVE_FIELDS, NUMBER_FIELDS, SECTION_BREAK, SHORT_FIELDS
from traceql.readers.chrome.layout import Document
from traceql.readers.chrome.metadata import read_metadata
from traceql.readers.chrome.pairs import close_pairs
from traceql.readers.timing import without_impossible_times
from traceql.model.recording import Recording
from traceql.model.frames import FRAMES, GPU_FRAMES, HOST_FRAMES

BATCH_BYTES = 3 << 20
_EPOCH_FROM_NS = 10**18  # 2001: an earlier time counts from boot or from the profiler's start
_OP_KINDS = ("operator", "python", "other")
_SHORT_LINE = (
    dict.fromkeys(SHORT_FIELDS, pl.String())
    | {"frame": pl.Enum([*FRAMES, *_OP_KINDS, "counters", "ignored"]), "phase": pl.Enum(["X", "B", "E"])}
    | dict.fromkeys(("pid", "tid", "correlation"), pl.Int64())
    | dict.fromkeys(("ts", "dur"), pl.Decimal(38, 3))  # microseconds, held as whole nanoseconds
)
_LONG_LINE = _SHORT_LINE | dict.fromkeys(NUMBER_FIELDS, pl.Int64()) | dict.fromkeys(COLLECTIVE_FIELDS, pl.String())


def build_recording(document: Document, first: bytes, lines: Iterator[bytes]) -> Recording:
    collector = _Collector(one_process=not document.top_level("traceqlVersion"))
    for rows in _batches(chain([first], lines)):
        collector.add(rows)
    frames, untimed = without_impossible_times(collector.finish(), may_start_early=False)
    meta, base_ns = read_metadata(document)
    starts = [frame["start_ns"].min() for name, frame in frames.items() if name != "memory"]
    zero = min((start for start in starts if isinstance(start, int)), default=0)
    meta.origin_ns = zero if zero >= _EPOCH_FROM_NS else base_ns and base_ns + zero
    meta.untimed, meta.counter_mode = untimed, collector.saw_counters
    shifted = {name: frame.with_columns(pl.col("^(start|end|time)_ns$") - zero) for name, frame in frames.items()}
    return Recording.of(document.source.path, meta, shifted)


def _batches(lines: Iterator[bytes]) -> Iterator[pl.DataFrame]:
    pending = [(bytearray(), _SHORT_LINE), (bytearray(), _LONG_LINE)]
    for text in lines:
        for (batch, schema), section in zip(pending, text.split(SECTION_BREAK), strict=True):
            batch += section
            if len(batch) > BATCH_BYTES:
                yield _parse(batch, schema)
                batch.clear()
    yield from (_parse(batch, schema) for batch, schema in pending if batch)


def _parse(batch: bytearray, schema: Mapping[str, pl.DataType]) -> pl.DataFrame:
    text = "\t".join(schema).encode() + b"\n" + batch
    rows = pl.read_csv(
        text, separator="\t", quote_char=None, schema=schema, ignore_errors=True, truncate_ragged_lines=True
    )
    start, length = (pl.col(column).to_physical().cast(pl.Int64, strict=False) for column in ("ts", "dur"))
    rows = rows.with_columns(
        pl.col(column for column in COLLECTIVE_FIELDS if column in schema).cast(pl.Categorical),
        name=pl.col("name").fill_null("").cast(pl.Categorical),
        start_ns=start,
        end_ns=start + length.clip(-1, 2**61),
    )
    if b"\\" in batch:
        unescaped = each(lambda name: json.loads(f'"{name}"', strict=False) if "\\" in name else name)
        rows = rows.with_columns(name=per_name(rows["name"], lambda names: unescaped(names).cast(pl.Categorical)))
    return rows.drop("blank", "ts", "dur")


class _Collector:
    """Sorts parsed rows into their frames, keeping only each frame's columns."""

    def __init__(self, *, one_process: bool) -> None:
        self.saw_counters = False
        self._one_process = one_process
        self._parts: defaultdict[str, list[pl.DataFrame]] = defaultdict(list)
        self._halves: list[pl.DataFrame] = []
        self._host_pids: Counter[int] = Counter()

    def add(self, rows: pl.DataFrame) -> None:
        whole = rows["phase"] == "X"
        if not whole.all():
            self._halves.append(rows.filter(~whole))
            rows = rows.filter(whole)
        self._sort(rows)

    def _sort(self, rows: pl.DataFrame) -> None:
        rows = rows.rename({"frame": "kind"})
        for kind in rows["kind"].unique().drop_nulls().sort():
            self.saw_counters |= kind == "counters"
            name = "ops" if kind in _OP_KINDS else kind
            if name not in FRAMES:
                continue
            own = rows.with_columns(pid="host_pid") if name in GPU_FRAMES else rows
            own = own.rename({"start_ns": "time_ns"}) if name == "memory" else own
            own = own.select(column for column in FRAMES[name].columns if column in own).filter(rows["kind"] == kind)
            if name in HOST_FRAMES:
                self._host_pids.update(dict(own["pid"].value_counts().iter_rows()))
            if name == "ops":
                own = own.with_columns(pl.col("kind").cast(pl.String).cast(pl.Categorical))
            self._parts[kind].append(own.drop("pid") if self._one_process else own)

    def finish(self) -> dict[str, pl.DataFrame]:
        if self._halves:
            self._sort(close_pairs(pl.concat(self._halves)))
        if ops := [part for kind in _OP_KINDS for part in self._parts.pop(kind, [])]:
            self._parts["ops"] = ops
        # Kineto files some threads under pid 0, and labels without a number are negative here.
        pid = max((pid for pid in sorted(self._host_pids) if pid > 0), key=self._host_pids.__getitem__, default=0)
        process = pl.lit(pid, pl.Int64) if self._one_process else pl.col("pid").fill_null(pid)
        frames = {
            name: pl.concat(self._parts.pop(name), how="diagonal").with_columns(pid=process)
            for name in list(self._parts)
        }
        if "copies" in frames:
            frames["copies"] = _described(frames["copies"])
        return frames


def _described(copies: pl.DataFrame) -> pl.DataFrame:
    """A copy's name is all there is: `Memcpy HtoD (Pageable -> Device)`, or `CopyHostToDevice` from older ROCm."""
    name = pl.col("name").cast(pl.String)
    host, device = "(H|Host|M)", "(D|A|Device)"
    patterns = {"h2d": (host, device), "d2h": (device, host), "d2d": (device, device), "h2h": (host, host)}
    direction = pl.coalesce(
        pl.when(name.str.contains(r"\bP(to|2)P\b|Peer")).then(pl.lit("p2p")),
        *(
            pl.when(name.str.contains(rf"(\b|Copy){source}(to|To|2){target}\b")).then(pl.lit(label))
            for label, (source, target) in patterns.items()
        ),
    )
    pinned = pl.when(name.str.contains("Pageable")).then(False).when(name.str.contains("Pinned")).then(True)
    return copies.with_columns(direction=direction, pinned=pinned, unified=name.str.contains("(?i)unified"))

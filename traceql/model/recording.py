"""What a reader produces and the analysis consumes: frames and metadata, nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import polars as pl

from traceql.model.names import per_name
from traceql.model.frames import FRAMES
from traceql.model.summary import Format


class Metadata(msgspec.Struct, kw_only=True):
    """Named, harmless facts about a capture. Stored in exports, so a new field needs a default."""

    format: Format
    origin_ns: int | None = None
    rank: int | None = None
    world_size: int | None = None
    role: str | None = None
    gpus: list[str] = []
    gpu_visible: bool | None = None
    gpu_traced: bool | None = None
    follows_forks: bool | None = None
    os_calls: bool = False
    counter_mode: bool = False
    frameworks: list[str] = []
    messages: list[str] = []  # the profiler's own, about GPU tracing only
    damage: list[str] = []  # clauses that say what is wrong with the file
    lost_events: int = 0
    lost_bytes: int = 0
    untimed: dict[str, int] = {}
    window_spent_at: int | None = None  # a log announced profiling at this iteration while its loop idled
    sliced: bool = False
    first_step_start_ns: int | None = None  # of a slice: where the step before it ended


@dataclass(frozen=True)
class Recording:
    """Frames in their compact form: text is categorical, and integers are as narrow as the reader chose."""

    path: str
    meta: Metadata
    frames: Mapping[str, pl.DataFrame]

    @classmethod
    def of(cls, path: str, meta: Metadata, frames: Mapping[str, pl.DataFrame]) -> "Recording":
        """Missing frames become empty ones and missing columns null ones."""
        return cls(path, meta, {name: _compact(name, frames.get(name)) for name in FRAMES})

    def __getitem__(self, name: str) -> pl.DataFrame:
        return self.frames[name]


def _compact(name: str, frame: pl.DataFrame | None) -> pl.DataFrame:
    types = {
        column: pl.Categorical if spec.dtype is pl.String else spec.dtype
        for column, spec in FRAMES[name].columns.items()
    }
    if frame is None:
        return pl.DataFrame(schema=types)
    missing = [pl.lit(None, dtype).alias(column) for column, dtype in types.items() if column not in frame]
    return frame.with_columns(pl.col(pl.String).cast(pl.Categorical), *missing).select(list(types))


def widened(frame: pl.DataFrame) -> pl.DataFrame:
    """A compact frame as users see it: plain strings and Int64."""
    text = [per_name(column, lambda names: names).alias(column.name) for column in frame.select(pl.col(pl.Categorical))]
    return frame.with_columns(*text, pl.selectors.integer().cast(pl.Int64))

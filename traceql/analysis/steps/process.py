"""One process's steps, computed once and shared by every rule and table."""

from functools import cached_property

import polars as pl

from traceql.analysis import intervals
from traceql.analysis.steps import phases
from traceql.analysis.steps import tiling as steps
from traceql.analysis.steps import timed as timers
from traceql.analysis.tree.activity import IS_COMMUNICATION, IS_COMPUTE, Activity
from traceql.analysis.steps.breakdown import break_down
from traceql.analysis.steps.inference import infer_markers
from traceql.analysis.intervals import END, LENGTH, START
from traceql.analysis.steps.markers import Markers, find_markers
from traceql.analysis.steps.tiling import DURATION, IDLE
from traceql.model.recording import Metadata
from traceql.model.settings import Settings


class Process:
    def __init__(self, pid: int | None, activity: Activity, meta: Metadata, settings: Settings) -> None:
        self.pid = pid
        self.activity = activity
        self.is_log = meta.format == "log"
        self.limits = settings.thresholds
        self._step_pattern = settings.step
        self._meta = meta

    @cached_property
    def markers(self) -> Markers | None:
        if self.is_log:
            return None
        found = find_markers(self.activity, self._step_pattern)
        return found if found or self._step_pattern else infer_markers(self.activity)

    @cached_property
    def threads(self) -> list[int] | None:
        return phases.foreground_threads(self.activity, self.markers.tid if self.markers else None)

    @cached_property
    def phases(self) -> pl.DataFrame:
        """Rows with `phase`, `name` and `duration_ns`; from a trace also `start_ns` and `end_ns`."""
        if self.is_log:
            return timers.timed_phases(self.activity.frames["timers"], self.activity.lexicon)
        return phases.find_phases(self.activity, self.threads).with_columns(duration_ns=LENGTH)

    @cached_property
    def _tiles(self) -> pl.DataFrame:
        if self.markers:
            passes = steps.host_passes(self.activity, self.markers, self.phases, self.limits)
            return steps.tile(self.activity, passes, self._meta.first_step_start_ns)
        span = intervals.hull(self.activity.gpu)
        whole = pl.DataFrame([span] if span else [], intervals.EMPTY.schema, orient="row")
        return whole.with_columns(idle=False, lost=False, step=0)

    @cached_property
    def remapping(self) -> pl.DataFrame:
        return phases.remapping_calls(self.activity, self._tiles, self.threads)

    @cached_property
    def windows(self) -> pl.DataFrame:
        """The steps or, with no markers, one window from the first GPU record to the last."""
        if self.is_log:
            rows = timers.log_steps(self.activity.frames["timers"], self.phases)
        else:
            rows = self._tiles.with_columns(duration_ns=LENGTH)
            rows = rows.hstack(break_down(self.activity, self._tiles, self.phases, self.remapping))
        rows = steps.mark_unusual(rows, self.limits.outlier_ratio).with_columns(pid=pl.lit(self.pid))
        return steps.conformed(rows.with_columns(lost=False) if self._meta.sliced else rows)

    @property
    def has_steps(self) -> bool:
        return self.windows.height > 0 if self.is_log else self.markers is not None

    @property
    def steps(self) -> pl.DataFrame:
        return self.windows if self.has_steps else self.windows.clear()

    @cached_property
    def working(self) -> pl.DataFrame:
        return self.windows.filter(~IDLE)

    @cached_property
    def judged(self) -> pl.DataFrame:
        """The working windows that rules may judge: lost kernel records would look like an idle GPU."""
        return self.working.filter(~pl.col("lost"), DURATION > 0)

    @cached_property
    def steady(self) -> pl.DataFrame:
        return self.steps.filter(~IDLE, ~pl.col("warmup"), ~pl.col("lost"), DURATION > 0)

    def share(self, column: str) -> float:
        """Of the judged time."""
        return int(self.judged[column].sum()) / (int(self.judged["duration_ns"].sum()) or 1)

    def step_of(self, launch_ns: pl.Series) -> pl.Series:
        """The step in which each launch was made, or null."""
        passes = self.steps.select(start_ns="host_start_ns", end_ns=pl.col("host_start_ns") + pl.col("host_ns"))
        return intervals.containing(passes, launch_ns).cast(pl.Int64).alias("step")

    def step_at(self, times: pl.Series) -> pl.Series:
        """The step in which each time falls, or null."""
        return intervals.containing(self.steps, times).cast(pl.Int64).alias("step")

    def exposed_ns(self, rows: pl.DataFrame, windows: pl.DataFrame) -> int:
        """How long `rows` went on within the windows while no kernel did."""
        if rows.is_empty():
            return 0
        kernels = intervals.union(self.activity.gpu.filter(IS_COMPUTE | IS_COMMUNICATION).select(START, END))
        return int(intervals.covered(intervals.subtract(intervals.union(rows), kernels), windows).sum())

"""One trace, split into its processes."""

from functools import cached_property

import polars as pl

from traceql.analysis import intervals
from traceql.analysis.tree.activity import Activity
from traceql.analysis.lexicon import Lexicon
from traceql.analysis.steps.process import Process
from traceql.model.names import Named, collective_kind, each, per_name, qualified_name, search, short_name
from traceql.model.recording import Recording, widened
from traceql.model.frames import EVENT_FRAMES, GPU_FRAMES
from traceql.model.settings import Settings


class Analysis:
    def __init__(self, recording: Recording, settings: Settings) -> None:
        self.recording = recording
        self.meta = recording.meta
        self.settings = settings
        self.limits = settings.thresholds

    @cached_property
    def lexicon(self) -> Lexicon:
        names = pl.concat([Named(self.recording[name]).names for name in ("ranges", "ops", "timers")])
        return Lexicon(names, self.meta.frameworks, self.settings.names)

    @cached_property
    def frames(self) -> dict[str, pl.DataFrame]:
        """The recording's frames, with each collective kernel's kind filled in."""
        kernels = self.recording["kernels"]

        def by_name(names: pl.Series) -> pl.Series:
            qualified = each(qualified_name)(names)
            is_collective = search(qualified, self.lexicon.collective)
            kinds = (collective_kind(name) if hit else None for name, hit in zip(qualified, is_collective, strict=True))
            return pl.Series(kinds, dtype=pl.Categorical)

        kind = per_name(kernels["name"], by_name)
        if kernels["collective"].null_count() < kernels.height:  # the recorded one tells all-to-all from send/receive
            recorded = per_name(kernels["collective"], lambda names: each(collective_kind)(names).cast(pl.Categorical))
            kind = pl.select(pl.when(kind.is_not_null()).then(recorded.fill_null(kind))).to_series()
        return dict(self.recording.frames) | {"kernels": kernels.with_columns(collective=kind)}

    def public_frame(self, name: str) -> pl.DataFrame:
        if name != "kernels":
            return widened(self.recording[name])
        kernels = self.frames["kernels"]
        return widened(kernels.with_columns(short_name=per_name(kernels["name"], each(short_name))))

    @cached_property
    def processes(self) -> list[Process]:
        distinct = (self.frames[name].lazy().select(pl.col("pid").unique()).collect() for name in EVENT_FRAMES)
        pids = sorted({pid for frame in distinct for pid in frame["pid"].drop_nulls()})
        if len(pids) <= 1:
            by_pid = {pids[0] if pids else None: self.frames}
        else:
            split = {
                name: frame.partition_by("pid", as_dict=True) for name, frame in self.frames.items() if "pid" in frame
            }
            by_pid = {
                pid: self.frames | {name: parts.get((pid,), self.frames[name].clear()) for name, parts in split.items()}
                for pid in pids
            }
        return [
            Process(pid, Activity(frames, self.lexicon), self.meta, self.settings) for pid, frames in by_pid.items()
        ]

    @cached_property
    def main(self) -> Process:
        """The process with the most GPU time; failing that, the most steps."""
        if len(self.processes) == 1:
            return self.processes[0]
        return max(self.processes, key=lambda process: (intervals.length(process.activity.gpu), process.steps.height))

    @cached_property
    def span(self) -> tuple[int, int]:
        spans = [span for process in self.processes if (span := process.activity.span)]
        if self.meta.format == "log":
            return 0, int(self.main.windows["duration_ns"].sum())
        return min((first for first, _ in spans), default=0), max((last for _, last in spans), default=0)

    @property
    def steps(self) -> pl.DataFrame:
        return pl.concat(process.steps for process in self.processes)

    @cached_property
    def busy_by_device(self) -> dict[int | None, pl.DataFrame]:
        """The union of all processes' records."""
        by_device: dict[int | None, list[pl.DataFrame]] = {}
        for process in self.processes:
            for device, busy in process.activity.busy_by_device.items():
                by_device.setdefault(device, []).append(busy)
        return {device: intervals.union(*sets) if sets[1:] else sets[0] for device, sets in by_device.items()}

    def with_steps(self, name: str) -> pl.DataFrame:
        """A public frame; GPU rows get the `step` that launched them."""
        frame = self.public_frame(name)
        if name not in GPU_FRAMES:
            return frame
        step = pl.repeat(None, frame.height, dtype=pl.Int64, eager=True)
        for process in self.processes:
            rows = (frame["pid"] == process.pid).arg_true() if frame.height else None
            if rows is not None and len(rows):
                step = step.scatter(rows, process.step_of(process.activity.of_launch(frame[rows], "start_ns")))
        return frame.with_columns(step=step)

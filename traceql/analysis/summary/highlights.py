"""The few facts about cost that a report leads with. `check` does without them."""

from collections.abc import Iterator

import polars as pl

from traceql.analysis.cost import code
from traceql.analysis.cost.operators import operator_totals, peaks_of, priced_calls, step_flops
from traceql.analysis.replay.window import window_of
from traceql.analysis.steps.candidates import loop_within_step, step_candidates
from traceql.analysis.steps.columns import DURATION
from traceql.analysis.steps.host_time import occupations
from traceql.analysis.steps.loop_phases import loop_phases
from traceql.analysis.steps.process import Process, median_ns
from traceql.analysis.steps.timed import TimedProcess
from traceql.analysis.steps.tokens import between_tokens
from traceql.analysis.steps.traced import TracedProcess
from traceql.analysis.tables.time import phase_totals, timer_totals
from traceql.analysis.timeline import intervals
from traceql.analysis.timeline.intervals import LENGTH, START
from traceql.analysis.trace import Analysis
from traceql.model.digest import ProcessDetail
from traceql.model.names import any_of
from traceql.model.recording import shapes_in
from traceql.model.summary import Gap, OperatorTotal, ServingPhase, Share, TimerTotal, TraceSummary
from traceql.model.wording import percent
from traceql.vocabulary import host

_FILLS_GAP = 0.25  # of a gap, for a name to be given for it
_LONG_GAP = 0.1  # of the judged time
_MOST_PHASES = 12  # keeps a summary small
_MOST_UNLINKED_SHARE = 0.2  # of kernel time; more would skew what is said of the code
_MOST_GRAPH_SHARE = 0.2  # of GPU time may be in unmatched graphs before that is said


def add_to(summary: TraceSummary, details: list[ProcessDetail], analysis: Analysis, top: int) -> None:
    main, peaks = analysis.main, peaks_of(analysis.meta.gpus, analysis.settings)
    for process, detail in zip(analysis.traced, details, strict=False):
        flops, detail.mfu = step_flops(process, peaks)
        if process is main:
            summary.flops, summary.mfu = flops, detail.mfu
    summary.serving = sorted(_serving(main), key=lambda phase: -phase.steps)
    summary.between_tokens = between_tokens(main) if isinstance(main, TracedProcess) else None
    if isinstance(main, TimedProcess):
        phases = phase_totals(main).head(_MOST_PHASES)
        summary.phases = [Share(*row) for row in phases.select("name", "total_ns", "share").rows()]
        if analysis.meta.times_calls:
            timers = timer_totals(main).head(_MOST_PHASES).select(TimerTotal.__struct_fields__)
            summary.timers = [TimerTotal(*row) for row in timers.cast({pl.Float64: pl.Int64}).rows()]
    if not isinstance(main, TracedProcess) or not (main.activity.has_launched_work or main.on_cpu):
        return
    if main.has_steps and not (window := window_of(main)).obstacle:
        summary.phases = _training_phases(main, window.among(main.main_phase()))
        summary.steps.backlog_call = _backlog_call(main)
    if not main.has_steps:
        summary.step_candidates = step_candidates(main.activity)
    elif main.working.height == 1 and not main.settings.step:
        summary.step_candidates = loop_within_step(main.activity)
    summary.longest_gap = None if main.on_cpu else _longest_gap(main)
    if (main.work if main.on_cpu else main.tree.code)["operator"].count():
        records = main.work.filter(main.belongs(main.work, main.steady))
        modules, functions = code.by_module(records).head(top), code.by_function(records).head(top)
        summary.top_modules = [Share(*row) for row in modules.select("name", "self_ns", "share").rows()]
        place = pl.format("{}({}): {}", "file", "line", "name")
        summary.top_functions = [Share(*row) for row in functions.select(place, "total_ns", "share").rows()]
        total = max(intervals.length(records), 1)
        operators = operator_totals(priced_calls(records, peaks)).head(top)
        summary.top_operators = [
            OperatorTotal(name, shapes_in(dims), ns, ns / total, *rest)
            for name, dims, ns, *rest in operators.select(
                "name", "input_dims", "total_ns", "tflops_per_s", "bound", "efficiency"
            ).rows()
        ]
    summary.hints = list(_hints(analysis, main))


def _training_phases(process: TracedProcess, steps: pl.DataFrame) -> list[Share]:
    activity = process.activity
    is_marked = activity.ranges.has(any_of((host.BACKWARD, *host.LOOP_PHASES.values())))
    if steps.is_empty() or not (is_marked or activity.ops.has(host.BACKWARD_OP)):
        return []
    phases = loop_phases(activity, steps, process.activities, process.threads).group_by("name").agg(DURATION.sum())
    rows = phases.with_columns(share=DURATION / DURATION.sum()).sort(-DURATION, "name").rows()
    return [Share(*row) for row in rows]


def _backlog_call(process: TracedProcess) -> str | None:
    """The blocking call that fills most of the first backlog, if no recorded work does."""
    if (held := process.steps.filter(pl.col("backlog_ns") > 0).head(1)).is_empty():
        return None
    backlog = held.select(start_ns=START - pl.col("backlog_ns"), end_ns=START)
    if 2 * intervals.covered(process.activity.busy, backlog).sum() > intervals.length(backlog):
        return None
    calls = process.activity.blocking_calls
    calls = calls.filter(2 * intervals.covered(backlog, calls) > intervals.length(backlog))
    return calls["name"][0] if calls.height else "launches that waited"


def _serving(process: Process) -> Iterator[ServingPhase]:
    for phase, steps in process.phases.items():
        if phase and process.has_steps:
            counted = steps.drop_nulls("tokens")
            rate = counted.select(pl.sum("tokens") / DURATION.sum() * 1e9).item() if counted.height else None
            requests = steps["requests"].quantile(0.5)
            yield ServingPhase(
                phase,
                steps.height,
                median_ns(steps) or 0,
                None if requests is None else round(requests),
                rate,
                int(steps["duration_ns"].sum()),
            )


def _longest_gap(process: TracedProcess) -> Gap | None:
    """Only one that stands out: a loop that idles in every step has other words for that."""
    judged = process.time_of(process.steady)
    first, last = intervals.hull(judged) or (0, 0)
    least = max(_LONG_GAP * intervals.length(judged), 1e6)
    long = process.gaps.lazy().filter(LENGTH >= least, pl.col("end_ns") > first, pl.col("start_ns") < last).collect()
    gaps = intervals.intersect(long.select("start_ns", "end_ns"), judged).filter(LENGTH >= least)
    if gaps.is_empty() or (process.has_steps and gaps.height >= process.steady.height > 1):
        return None
    gap = gaps.top_k(1, by=LENGTH)
    name, share = next(iter(occupations(process, gap)), (None, 0.0))
    length = intervals.length(gap)
    return Gap(gap["start_ns"][0], length, name if share >= _FILLS_GAP else None, round(length * share))


def _hints(analysis: Analysis, process: TracedProcess) -> Iterator[str]:
    """What would let traceql say more."""
    activity, match = process.activity, process.tree.graph_match
    unmatched = activity.gpu[match.replayed.filter(~match.replayed.is_in(match.matched["row"].implode()))]
    share = intervals.length(unmatched) / max(intervals.length(activity.gpu), 1)
    if analysis.meta.gpu_metrics:
        yield (
            f"It has {analysis.meta.gpu_metrics:,} samples of GPU counters: see `traceql report`, or the gpu_metrics "
            "table."
        )
    if activity.unlinked_share > _MOST_UNLINKED_SHARE:
        yield (
            f"{percent(activity.unlinked_share)} of kernel time has no recorded launch, so neither its code nor the "
            "cause of the idle time before it is known; record the host's API calls, the driver's too."
        )
    elif unmatched.height and (analysis.graph_trace or process.tree.graphs_built):
        yield (
            f"{unmatched.height:,} kernels of CUDA graphs match no graph that was seen being built, "
            "so their operators are unknown."
        )
    elif share > _MOST_GRAPH_SHARE:
        yield (
            f"{percent(share)} of GPU time is in CUDA graphs; for their operators, "
            "pass --graph-trace a trace of the graphs being built."
        )
    elif analysis.graph_trace and match.replayed.is_empty():
        yield "It replays no CUDA graph's kernels, so --graph-trace adds nothing."
    elif "operator" in activity.op_kinds or analysis.graph_trace:
        has_shapes = bool(activity.ops.frame["input_dims"].count() or process.tree.code["input_dims"].count())
        options = analysis.recording.traits.options
        recorded = (has_shapes, activity.has_stacks)
        if missing := [option for option, is_on in zip(options, recorded, strict=True) if option and not is_on]:
            yield f"Record with {' and '.join(missing)}."

"""The capture holds no kernel rows, so it cannot say where GPU time went.

An error. The cause is the first of these that fits:

| Cause | The file shows | What to do |
|---|---|---|
| `graphs-only` | Whole CUDA graphs, without their kernels | Record with `--cuda-graph-trace=node` |
| `kernels-not-recorded` | Launch calls | Look at CUPTI: driver against toolkit, a second profiler, counter mode, no flush before exit |
| `idle-window` | Three or more steps, all idle, and no sign that GPU tracing was off or failed | Gate the capture on working iterations |
| `profiler-error` | The profiler reports a CUPTI failure; or an unsupported driver, and there is no GPU API call | Act on the quoted message |
| `no-launches` | GPU API calls, none of them a launch | Move the model to the GPU, open the window later, or trace the worker |
| `cpu-only` | Host activity and no GPU API call | Turn CUDA tracing on, make a GPU visible, or open a worker's trace |
| `no-events` | Nothing that the program did | Check that the schedule became active, or that the capture range opened |

A frontend's trace beside worker traces that have kernels is only a note. A log is never an empty capture.
"""

from collections.abc import Iterator

from traceql.analysis.trace import Analysis
from traceql.detectors._shared import GATE_ON_WORK
from traceql.model.frames import EVENT_FRAMES
from traceql.model.summary import Finding
from traceql.vocabulary.messages import CUPTI_FAILURE, NO_GPU, UNSUPPORTED_DRIVER, first_message
from traceql.model.wording import duration, plural, printable

RULE = "empty-capture"
_FOLLOW_WORKERS = "if workers do the GPU work, trace them too (nsys: --trace-fork-before-exec=true)"


def check_trace(analysis: Analysis) -> Iterator[Finding]:
    frames = analysis.frames
    if analysis.meta.format == "log" or frames["kernels"].height:
        return
    launches = sum(len(process.activity.launches) for process in analysis.processes)
    cause, reason, fix = _diagnose(analysis, launches)
    if analysis.meta.damage:
        fix = f"The file is damaged and the kernels may be in the lost part, so get a whole one first. Otherwise: {fix}"
    steps = analysis.steps
    yield Finding(
        rule=RULE,
        severity="error",
        cause=cause,
        message=f"No kernels were recorded: {reason}.",
        evidence={name: frames[name].height for name in ("api_calls", "graphs", "copies")}
        | {"launches": launches, "steps": steps.height, "idle_steps": steps["idle"].sum()}
        | {"profiler_messages": analysis.meta.messages[:3]},
        fix=analysis.lexicon.fix(RULE, cause, fix),
        at_stake_ns=analysis.span[1] - analysis.span[0],
    )


def _diagnose(analysis: Analysis, launches: int) -> tuple[str, str, str]:
    frames, meta, steps = analysis.frames, analysis.meta, analysis.steps
    calls = frames["api_calls"].height
    failure = first_message(meta.messages, CUPTI_FAILURE)
    failure = failure or (None if calls else first_message(meta.messages, UNSUPPORTED_DRIVER))
    if graphs := frames["graphs"].height:
        reason = f"the GPU ran {plural(graphs, 'CUDA graph')}, traced whole and without the kernels inside"
        return "graphs-only", reason, "Record with nsys profile --cuda-graph-trace=node."
    if launches:
        return "kernels-not-recorded", *_not_recorded(analysis, launches, failure)
    all_idle = steps.height >= analysis.limits.idle_steps and steps["idle"].all()
    if all_idle and not failure and meta.gpu_traced is not False:
        reason = f"the window was spent on {steps.height:,} idle passes of the loop ({duration(int(steps['duration_ns'].sum()))})"
        return "idle-window", reason, GATE_ON_WORK
    if failure:
        return "profiler-error", f'the profiler reported "{printable(failure)}"', _fix_for(failure)
    if calls or frames["copies"].height or frames["memsets"].height:
        return "no-launches", *_no_launches(analysis, calls)
    if meta.os_calls or any(frames[name].height for name in (*EVENT_FRAMES, "memory")):
        return "cpu-only", *_cpu_only(analysis)
    if meta.format == "nsys":
        fix = "Check that the run reaches the start of its capture range (cudaProfilerStart, or the NVTX range)."
    else:
        fix = "Call prof.step() every iteration, and run for more than skip_first + wait + warmup steps."
    return "no-events", "the file holds nothing that the program did, so recording never began", fix


def _not_recorded(analysis: Analysis, launches: int, failure: str | None) -> tuple[str, str]:
    reason = f"the program made {plural(launches, 'launch call')}"
    if analysis.meta.counter_mode:
        return (
            f"{reason}, but CUPTI was collecting hardware counters, which replaces kernel tracing",
            "Record without profiler_metrics in experimental_config; take counters in a separate run.",
        )
    if failure := failure or first_message(analysis.meta.messages, UNSUPPORTED_DRIVER):
        return f'{reason}, and the profiler reported "{printable(failure)}"', _fix_for(failure)
    return (
        f"{reason}, but CUPTI delivered no record of them",
        "Check that the driver is as new as the CUDA toolkit, that no second profiler is attached, and that the "
        "program synchronises and stops the profiler before it exits. `traceql doctor` tests the set-up.",
    )


def _fix_for(failure: str) -> str:
    if "MULTIPLE_SUBSCRIBERS" in failure:
        return "Run one profiler at a time: CUPTI takes a single subscriber, so not torch.profiler under nsys."
    if "PRIVILEGES" in failure:
        return "Allow profiling for this user (NVreg_RestrictProfilingToAdminUsers=0), or run with CAP_SYS_ADMIN."
    return "Use a profiler and CUDA toolkit that support the installed driver; `traceql doctor` lists the versions."


def _no_launches(analysis: Analysis, calls: int) -> tuple[str, str]:
    reason = f"the program made {plural(calls, 'GPU API call')} and none launched a kernel"
    if copies := analysis.frames["copies"].height:
        return (
            f"{reason}; it only got as far as {plural(copies, 'copy', 'copies')}",
            f"Open the window later or keep it open longer, and check that the run did not fail first; {_FOLLOW_WORKERS}.",
        )
    if operators := sum(process.activity.model_ops.height for process in analysis.processes):
        return (
            f"{reason}, while {plural(operators, 'operator')} ran on the CPU",
            'Move the model and its inputs to the GPU: model.to("cuda").',
        )
    return reason, f"Check that the model is on the GPU and the window is not too early; {_FOLLOW_WORKERS}."


def _cpu_only(analysis: Analysis) -> tuple[str, str]:
    meta = analysis.meta
    turn_on = "add cuda to nsys --trace" if meta.format == "nsys" else "add ProfilerActivity.CUDA to activities"
    visible = "Run where a GPU is visible: check nvidia-smi, CUDA_VISIBLE_DEVICES and that torch is a GPU build"
    if meta.role == "frontend":
        return "this is a frontend process, which does no GPU work", "Open a worker's trace instead."
    if meta.gpu_traced is False:
        return "CUDA tracing was off", f"Record again and {turn_on}."
    if said := first_message(meta.messages, NO_GPU):
        return f'no GPU was visible (the profiler says "{printable(said)}")', f"{visible}."
    if meta.gpu_visible is False:
        return "only the host was traced, and the file lists no GPU", f"{visible}; then {turn_on}."
    if meta.gpu_traced:
        forks = ", and forked children were not followed" if meta.follows_forks is False else ""
        return f"CUDA tracing was on but no traced process called CUDA{forks}", f"{visible}; {_FOLLOW_WORKERS}."
    return "only host activity was traced", f"Record again and {turn_on}; {_FOLLOW_WORKERS}."

"""The GPU is idle because the host does not feed it.

A warning when the GPU is starved for half of the steady step, and neither another rule nor another process on the same
GPU explains it. Starved time is idle time before the next record was handed over, while none of the process's GPUs works.
Below that it is a note if a remedy gains 5%, or if start-up takes a fifth of the time.

    total += loss.item()  # one fault: the host waits for the GPU, and then the GPU for the host
    total += loss.detach()  # its cure: read the value once, after many steps

The host's time goes to the first cause that fits it, and each cause's remedy is tried. The finding names the one that
gains most, and mentions the others that gain 5%. `check` tries none, and names the one with most starved time.

| Cause | The host is | What to do |
|---|---|---|
| `compilation` | In Dynamo, Inductor or Triton's compiler, in step after step | Find why it recompiles |
| `garbage-collection` | In Python's collector | Freeze or disable it, and collect at chosen steps |
| `allocator` | In malloc and free calls, in steady steps | Keep the caching allocator's blocks |
| `cold-start` | Creating contexts, loading modules, cuDNN or cuBLAS, autotuning, or compiling for the first time | Profile after a warm-up |
| `io` | In file or socket calls, or saving a checkpoint | Move them to another thread |
| `optimizer-groups` | Stepping an optimizer that has 20 or more parameter groups | Merge the groups |
| `host-work` | In named work that launches nothing, or in a long unmarked stretch | Speed it up, or overlap it |
| `blocking-launches` | Waiting in every launch until its kernel is over | Unset `CUDA_LAUNCH_BLOCKING` |
| `sync-stall` | Catching up after blocking calls, which keep it from running ahead | Take the named operator out of the loop |
| `launch-bound` | Doing no more than launch operators | CUDA graphs, `torch.compile`, a larger batch |

With `--cpu`, operators stand for the GPU: the starved time is that in which none runs.

Recording Python stacks slows the host and inflates this; the message says when they were on. With no steps, the window
may include start-up and compilation.

Evidence: `share`, `gpu_idle_ns`, `starved_ns`, `cause_share`, `short_gap_share`, `stall_share`, `operator`, `ranges`,
`python_stacks`, `other_causes` (each with its gain), and `estimated_speedup`, an upper bound.
"""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from traceql.analysis.replay.changes import Change
from traceql.analysis.steps.host_causes import CAUSES
from traceql.analysis.steps.process import last_regime
from traceql.analysis.steps.traced import TracedProcess
from traceql.analysis.timeline import intervals
from traceql.detectors.host_bound.advice import compiler_fix
from traceql.detectors.host_bound.causes import Starvation
from traceql.diagnosis.rule import Claim, Rule, Scope, Stage, speedup
from traceql.model.limits import LAUNCH_GAP_US
from traceql.model.thresholds import Threshold
from traceql.vocabulary import host

SHARE = Threshold("gpu-idle-share", 0.5, "Share of the steady step in which the GPU is starved")
LEAST_MS = Threshold("gpu-idle-ms", 1, "The least starved time worth a warning", "amount")


def _starved(scope: Scope, process: TracedProcess, windows: pl.DataFrame) -> pl.DataFrame:
    explained = (times for part, times in process.host_parts.items() if part in scope.explained)
    return intervals.subtract(
        process.starved_in(windows), intervals.union(*explained, scope.analysis.used_by_others(process))
    )


def _check(scope: Scope) -> Iterator[Claim]:
    process, idle_ns = scope.traced, int(scope.windows["gpu_idle_ns"].sum())
    least_ns = max(SHARE(scope.limits) * scope.total_ns, LEAST_MS(scope.limits) * 1e6, 1)
    is_on_cpu = process is not None and process.on_cpu and "operator" in process.activity.op_kinds
    if (
        process
        and not is_on_cpu
        and process.has_steps
        and not len(process.activity.launches)
        and not process.activity.has_launched_work
    ):
        yield from _recompiling(scope, process, least_ns)
    # Missing records look like an idle GPU.
    if process is None or not (process.activity.has_launched_work or is_on_cpu) or not scope.is_complete:
        return
    if idle_ns < least_ns and scope.replayed.is_empty():
        return
    starved = _starved(scope, process, scope.windows)
    starved_ns, steps = intervals.length(starved), scope.replayed
    over_threshold = starved_ns >= least_ns
    shared_ns = intervals.covered(scope.analysis.used_by_others(process), scope.windows).sum()
    if not over_threshold and 2 * shared_ns > idle_ns:  # a faster host would find the GPU taken
        return
    if over_threshold and not intervals.covered(starved, steps).sum():
        steps = (
            last_regime(scope.windows)
            if intervals.covered(starved, last_regime(scope.windows)).sum()
            else scope.windows
        )
    if steps.is_empty():
        return
    gaps = intervals.intersect(starved, process.time_of(steps))
    has_stacks, estimate = process.activity.has_stacks, speedup(scope.total_ns, starved_ns)
    evidence = {"share": starved_ns / scope.total_ns, "gpu_idle_ns": idle_ns, "starved_ns": starved_ns}
    for claim in Starvation(replace(scope, windows=steps), gaps, is_warning=over_threshold).claims():
        is_once = claim.cause == "cold-start"  # no step gets faster for leaving it out of the capture
        is_inflated = has_stacks and claim.cause not in CAUSES and not process.unprofiled_ns
        caveats = " Python stacks were recorded, which inflates this." if is_inflated else ""
        if process.activity.launches_block and claim.cause != "blocking-launches":
            caveats += " Each launch waits for its kernel, as with CUDA_LAUNCH_BLOCKING=1, which inflates this."
        caveats += "" if process.has_steps or is_once else " With no steps marked, this may include start-up."
        yield replace(
            claim,
            message=claim.message + caveats,
            evidence=evidence | claim.evidence | {"python_stacks": has_stacks, "estimated_speedup": estimate},
            estimate=None if is_once or not over_threshold else estimate,
            over_threshold=over_threshold or is_once,  # it has no gain by which to earn a note
            severity=None if over_threshold else "note",
        )


def _recompiling(scope: Scope, process: TracedProcess, least_ns: float) -> Iterator[Claim]:
    """The one cause that needs no GPU to be seen."""
    calls = process.activity.annotations(host.COMPILATION)
    spent = intervals.covered(intervals.union(calls), scope.windows)
    if (spent > 0).sum() > 1 and (spent_ns := int(spent.sum())) >= least_ns:
        yield Claim(
            cause="compilation",
            message=f"The host is compiling again and again, for {scope.amount(spent_ns)}.",
            evidence={"share": spent_ns / scope.total_ns, "estimated_speedup": speedup(scope.total_ns, spent_ns)},
            fix=compiler_fix(calls),
            at_stake_ns=spent_ns,
            estimate=speedup(scope.total_ns, spent_ns),
            remedy=Change(host_time=intervals.union(calls)),
            instances=calls,
        )


RULE = Rule(
    stage=Stage.TIMING,
    severity="warning",
    thresholds=(SHARE, LEAST_MS, LAUNCH_GAP_US),
    concerns=lambda limits: ~pl.col("idle") & (pl.col("gpu_idle_ns") >= SHARE(limits) * pl.col("duration_ns")),
    process=_check,
)

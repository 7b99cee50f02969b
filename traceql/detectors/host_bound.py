"""The GPU is idle because the host does not feed it.

A warning when the GPU is idle for half of the working time, and neither another rule nor another process on the same
GPU explains it. Warm-up steps are left out.

| Cause | The gaps | What to do |
|---|---|---|
| `launch-bound` | Are mostly under 200 us | Launch fewer, larger kernels: CUDA graphs, `torch.compile`, a larger batch |
| `sync-stall` | Mostly begin, or pass, with the host blocked on the GPU | Remove the named operator from the loop, or run it less often |
| `host-work` | Are long, and the host is doing something else | Speed up or overlap the named ranges |

Recording Python stacks slows the host and inflates this; the message says when they were on. With no steps, the window
may include start-up and compilation.

Evidence: `share`, `gpu_idle_ns`, `short_gap_share`, `stall_share`, `operator`, `ranges`, `python_stacks`, and
`estimated_speedup`, an upper bound.
"""

from collections.abc import Iterator

import polars as pl

from traceql.analysis import intervals
from traceql.analysis.steps.host_time import after_blocking, gpu_gaps, occupations
from traceql.analysis.intervals import LENGTH
from traceql.analysis.steps.process import Process
from traceql.analysis.trace import Analysis
from traceql.detectors import data_loader, incomplete_capture, offload_dominated, weight_sync
from traceql.detectors._shared import amount, estimate, speedup
from traceql.model.summary import Finding
from traceql.model.wording import duration, percent, shorten

RULE = "host-bound"
_EXPLAINED_BY = {"data_ns": data_loader, "weight_sync_ns": weight_sync, "offload_ns": offload_dominated}
_FIXES = {
    "launch-bound": "Launch fewer, larger kernels: use CUDA graphs or torch.compile, fused operators, or a larger batch.",
    "sync-stall": "Take that call out of the loop or make it less often, so that the host can queue work ahead.",
    "host-work": "Speed that work up, or overlap it with the GPU's; if it is many small operators, use torch.compile or "
    "CUDA graphs.",
}


def check_process(analysis: Analysis, process: Process) -> Iterator[Finding]:
    activity, windows, limits = process.activity, process.judged.filter(~pl.col("warmup")), process.limits
    total_ns, idle_ns = int(windows["duration_ns"].sum()), int(windows["gpu_idle_ns"].sum())
    least_ns = max(limits.gpu_idle_share * total_ns, limits.gpu_idle_ms * 1e6, 1)
    if idle_ns < least_ns or not activity.has_launched_work:
        return
    if any(incomplete_capture.check_trace(analysis)) or incomplete_capture.lost_tail(analysis, process):
        return  # missing records look like an idle GPU
    unclaimed = (column for column, rule in _EXPLAINED_BY.items() if not any(rule.check_process(analysis, process)))
    unexplained_ns = min(idle_ns, sum(int(windows[column].sum()) for column in ("other_ns", *unclaimed)))
    by_device = {device: gpu_gaps(process, device, windows) for device in activity.devices}
    if unexplained_ns - _used_by_others(analysis, process, by_device) < least_ns:
        return
    cause, detail, fix, evidence = _diagnose(process, max(by_device.values(), key=intervals.length))
    caveats = " Python stacks were recorded, which inflates this." if activity.has_ops("python") else ""
    caveats += "" if process.has_steps else " With no steps marked, this may include start-up."
    yield Finding(
        rule=RULE,
        severity="warning",
        cause=cause,
        pid=process.pid,
        message=f"The GPU is idle for {amount(process, idle_ns, windows)}: {detail}.{caveats}"
        + estimate(total_ns, idle_ns, "at best"),
        evidence={
            "share": idle_ns / total_ns,
            "gpu_idle_ns": idle_ns,
            **evidence,
            "python_stacks": activity.has_ops("python"),
            "estimated_speedup": speedup(total_ns, idle_ns),
        },
        fix=analysis.lexicon.fix(RULE, cause, fix),
        at_stake_ns=unexplained_ns,
    )


def _diagnose(process: Process, gaps: pl.DataFrame) -> tuple[str, str, str, dict[str, object]]:
    """The cause, a clause that describes it, its fix, and the evidence."""
    idle_ns, longest_ns = gaps.select(LENGTH.sum(), longest=LENGTH.max()).row(0)
    is_short = process.limits.launch_gap_us * 1000 > LENGTH
    short_share = intervals.length(gaps.filter(is_short)) / idle_ns
    stalls = after_blocking(process, gaps.filter(~is_short))
    stall_share = intervals.length(stalls) / idle_ns
    doing = [(shorten(name, 70), share) for name, share in occupations(process, gaps)[:3] if share >= 0.05]
    named = [f"{name} ({percent(share)})" for name, share in doing]
    mostly_unnamed = sum(share for _, share in doing) < 0.5
    meanwhile = ", ".join([*named, *(["unmarked or scattered code"] if mostly_unnamed else [])])
    evidence: dict[str, object] = {"short_gap_share": short_share, "stall_share": stall_share, "operator": None}
    evidence["ranges"] = [name for name, _ in doing]
    if short_share > 0.5:
        detail = f"{percent(short_share)} of that is gaps under {process.limits.launch_gap_us:g} us between kernels"
        return "launch-bound", detail, _FIXES["launch-bound"], evidence
    if stall_share > 0.5:
        totals = stalls.group_by("operator").agg(total=LENGTH.sum()).sort("total", "operator")
        evidence["operator"] = operator = shorten(totals["operator"][-1])
        if intervals.length(stalls.filter("waiting")) > idle_ns / 2:
            fix = "The GPU may be running work that this capture lacks: look for another process on it, or record more steps."
            return "sync-stall", f"the host waits in {operator} while no GPU work is recorded", fix, evidence
        detail = f"the host blocks in {operator}, then the GPU runs dry during {meanwhile}"
        return "sync-stall", detail, _FIXES["sync-stall"], evidence
    if longest_ns > idle_ns / 2:
        fix = "If that is compilation or lazy loading, profile after a warm-up; otherwise speed that work up."
        return "host-work", f"one gap lasts {duration(longest_ns)}, and the host is in {meanwhile}", fix, evidence
    fix = "Put ranges around the host's work to see what it is." if mostly_unnamed else _FIXES["host-work"]
    return "host-work", f"the host is in {meanwhile}; the longest gap is {duration(longest_ns)}", fix, evidence


def _used_by_others(analysis: Analysis, process: Process, gaps: dict[int | None, pl.DataFrame]) -> int:
    """How much of the gaps other processes filled, averaged over the devices."""
    used = 0
    for device, own_gaps in gaps.items():
        others = (other.activity.busy_by_device.get(device) for other in analysis.processes if other is not process)
        used += int(intervals.covered(intervals.union(*(busy for busy in others if busy is not None)), own_gaps).sum())
    return used // len(gaps)

"""Moving state between host and GPU takes up the step.

Only exposed time counts: a copy hidden under compute costs nothing. It is a warning when `offload` is half of all
working time, or a fifth of it with two or more steps that are half offload. A first step that alone is dominated is a
model being loaded: it is left out, and noted. With no steps it is a warning when copies and kernels take turns ten
times or more, and otherwise a note.

| Cause | The trace shows | What to do |
|---|---|---|
| `sleep-wake` | Sleep and wake phases, or memory unmapped and mapped again | Keep the state resident, if there is room |
| `cpu-optimizer` | An optimizer step on the CPU for a model on the GPU | Move the optimizer to the GPU, or shard it |
| `paging` | Unified-memory migrations | Prefetch, or make the working set fit |
| `round-trip` | Each direction moves at least a quarter of the other's bytes | Keep those tensors on the GPU |
| `one-way` | Copies mostly in one direction | Keep weights resident; overlap copies from pinned memory |

Evidence: `steps` (how many are dominated), `share`, `offload_ns`, `h2d_bytes`, `d2h_bytes`, `h2d_gb_per_s`,
`d2h_gb_per_s`, `pageable_share`, `sleep_ns`, `wake_ns`, and `estimated_speedup`, which is working time over working time
without offload.
"""

from collections.abc import Iterator
from typing import Any

import polars as pl

from traceql.analysis import intervals
from traceql.analysis.tree.activity import IS_LAUNCHED_WORK, KIND
from traceql.analysis.intervals import END, LENGTH, START
from traceql.analysis.steps.phases import PHASE
from traceql.analysis.steps.process import Process
from traceql.analysis.steps.tiling import DURATION
from traceql.analysis.trace import Analysis
from traceql.detectors._shared import amount, estimate, speedup
from traceql.model.summary import Finding
from traceql.model.wording import duration, percent, size

RULE = "offload-dominated"
OFFLOAD, BYTES = pl.col("offload_ns"), pl.col("bytes")
_FIXES = {
    "sleep-wake": "Turn sleep or offload off so that the state stays on the GPU (slime/vime: --no-offload-train; TRL: "
    "vllm_enable_sleep_mode=False; verl: param_offload=False).",
    "cpu-optimizer": "Keep the optimizer's state on the GPU, sharded or in 8 bits if it does not fit.",
    "paging": "Make the working set fit in GPU memory, or prefetch it with cudaMemPrefetchAsync.",
    "round-trip": "Keep these tensors on the GPU between uses; look for an offload option or a .cpu() in the loop.",
    "one-way": "Keep what is copied again and again on the GPU, or overlap the copies with compute on another stream.",
}


def check_process(analysis: Analysis, process: Process) -> Iterator[Finding]:
    windows, limits = process.judged, process.limits
    is_dominated = limits.offload_share * DURATION <= OFFLOAD
    dominated = windows.select(is_dominated).to_series()
    if not dominated.any():
        return
    # Without kernels there is nothing to be dominated, and empty-capture has the word; a named phase still counts.
    if not process.is_log and not process.activity.has_launched_work and process.phases.is_empty():
        return
    first_alone = process.has_steps and dominated[0] and dominated.sum() == 1
    if first_alone and windows.height > 1:
        yield _finding(process, windows.head(1), "The first step looks like a model being loaded, and is left out")
    elif not process.has_steps or (process.markers and process.markers.from_kernels):
        if process.share("offload_ns") >= limits.offload_share:
            repeats = _turns(process) >= limits.offload_turns
            yield _finding(process, windows, None if repeats else "This may be one-off loading")
    elif process.share("offload_ns") >= limits.offload_share or (
        process.share("offload_ns") >= limits.offload_partial_share and dominated.sum() >= limits.offload_steps
    ):
        finding = _finding(process, windows, None)
        is_load = first_alone and finding.cause == "one-way" and _turns(process) < limits.offload_turns
        yield _finding(process, windows, "The only step looks like a model being loaded") if is_load else finding


def _turns(process: Process) -> int:
    """How often kernels follow a stretch of copying."""
    rows = process.activity.gpu.filter(IS_LAUNCHED_WORK | (KIND == "transfer")).drop_nulls("end_ns").sort(START)
    copying = KIND == "transfer"
    runs = rows.group_by(copying.rle_id().alias("run"), maintain_order=True).agg(copying.first(), total=LENGTH.sum())
    copied = runs.filter("kind", pl.col("run") < pl.col("run").max())["total"].sort(descending=True)
    # Scalar reads after one big upload are no turns: leave out runs that are tiny beside the average.
    return int((copied >= copied.sum() / max(len(copied), 1) / 20).sum())


def _finding(process: Process, windows: pl.DataFrame, excuse: str | None) -> Finding:
    offload_ns, total_ns = windows.select(OFFLOAD.sum(), DURATION.sum()).row(0)
    copies = process.activity.frames["copies"].filter(pl.col("direction").is_in(["h2d", "d2h"]))
    copies = copies.filter(intervals.containing(windows, copies["start_ns"]).is_not_null())
    evidence = {
        "steps": windows.filter(process.limits.offload_share * DURATION <= OFFLOAD).height if process.has_steps else 0,
        "share": offload_ns / total_ns,
        "offload_ns": offload_ns,
        **_traffic(copies, known=not process.is_log),
        **{f"{phase}_ns": _phase_ns(process, phase, windows) for phase in ("sleep", "wake")},
        "estimated_speedup": speedup(total_ns, offload_ns),
    }
    cause = _cause(process, windows, copies, evidence)
    what = f"{amount(process, offload_ns, windows)}: {_describe(process, cause, evidence, windows.height)}."
    if excuse:
        message = f"{excuse}. Offload takes {what.replace('of working time', 'of it').replace(' a step', '')}"
        fix = "Nothing, if it happens once; start the capture after loading to see the steady state."
    else:
        message = f"Offload takes {what}{estimate(total_ns, offload_ns)}"
        fix = process.activity.lexicon.fix(RULE, cause, _FIXES[cause]) + _extra_advice(cause, evidence)
    return Finding(
        rule=RULE,
        severity="note" if excuse else "warning",
        cause=cause,
        pid=process.pid,
        message=message,
        evidence=evidence,
        fix=fix,
        at_stake_ns=offload_ns,
    )


def _phase_ns(process: Process, phase: str, windows: pl.DataFrame) -> int:
    rows = process.phases.filter(PHASE == phase)
    if process.is_log:
        return int(rows.filter(pl.col("position").is_in(windows["step"].implode()))["duration_ns"].sum())
    return process.exposed_ns(rows, windows)


def _traffic(copies: pl.DataFrame, *, known: bool) -> dict[str, Any]:
    traffic: dict[str, Any] = {}
    for direction in ("h2d", "d2h"):
        rows = copies.filter(pl.col("direction") == direction)
        moved, elapsed = rows.drop_nulls("bytes").select(BYTES.sum(), LENGTH.sum()).row(0)
        traffic[f"{direction}_bytes"] = moved if known and (rows.is_empty() or rows["bytes"].count()) else None
        traffic[f"{direction}_gb_per_s"] = moved / elapsed if elapsed else None
    pageable, total = copies.drop_nulls("pinned").select(BYTES.filter(~pl.col("pinned")).sum(), all=BYTES.sum()).row(0)
    return traffic | {"pageable_share": pageable / total if total else None}


def _cause(process: Process, windows: pl.DataFrame, copies: pl.DataFrame, evidence: dict[str, Any]) -> str:
    enough = max(1, process.limits.offload_cause_share * evidence["offload_ns"])
    weight = BYTES if copies["bytes"].count() else LENGTH  # ROCm may give no sizes
    up, down = (copies.filter(pl.col("direction") == way).select(weight.sum()).item() for way in ("h2d", "d2h"))
    both_ways = 0 < min(up, down) >= process.limits.round_trip_share * max(up, down)
    if evidence["sleep_ns"] + evidence["wake_ns"] >= enough:
        return "sleep-wake"
    if process.is_log:
        return "one-way"
    # A growing allocator unmaps and maps too, but briefly, and nothing goes out and comes back.
    remapped = process.exposed_ns(process.remapping, windows)
    if remapped >= enough or (remapped and both_ways):
        return "sleep-wake"
    if process.exposed_ns(process.phases.filter(PHASE == "cpu_optimizer"), windows) >= enough:
        return "cpu-optimizer"
    if process.exposed_ns(copies.filter("unified").select(START, END), windows) >= enough:
        return "paging"
    return "round-trip" if both_ways else "one-way"


def _describe(process: Process, cause: str, evidence: dict[str, Any], steps: int) -> str:
    clauses = {
        "sleep-wake": [f"{p} {duration(evidence[f'{p}_ns'] / steps)}" for p in ("sleep", "wake") if evidence[f"{p}_ns"]]
        or ["GPU memory is unmapped and mapped again, as in sleep and wake"],
        "cpu-optimizer": ["the optimizer runs on the CPU"],
        "paging": ["unified memory is paged in and out"],
    }.get(cause, [])
    largest = max(evidence["h2d_bytes"] or 0, evidence["d2h_bytes"] or 0)
    for direction, label in (("d2h", "to the host"), ("h2d", "to the GPU")):
        if (moved := evidence[f"{direction}_bytes"]) and moved >= largest / 100:
            rate = evidence[f"{direction}_gb_per_s"]
            clauses.append(f"{size(moved / steps)} {label}" + (f" at {rate:.1f} GB/s" if rate else ""))
    if evidence["pageable_share"] and evidence["pageable_share"] >= 0.5:
        clauses.append(f"{percent(evidence['pageable_share'])} of it pageable")
    return ", ".join(clauses) or ("timers named for offload" if process.is_log else "copies between host and GPU")


def _extra_advice(cause: str, evidence: dict[str, Any]) -> str:
    advice = ""
    if cause == "sleep-wake" and evidence["d2h_bytes"]:
        advice += f" That needs about {size(evidence['d2h_bytes'] / max(evidence['steps'], 1))} more GPU memory."
    if (evidence["pageable_share"] or 0) >= 0.5:
        advice += " If the copies must stay, pin the host memory."
    return advice

"""What several rules say in the same way."""

from collections.abc import Iterator

import polars as pl

from traceql.analysis.steps.phases import PHASE
from traceql.analysis.steps.process import Process
from traceql.model.summary import Finding
from traceql.model.wording import duration, percent, shorten


def speedup(total_ns: int, saved_ns: int) -> float | None:
    return total_ns / (total_ns - saved_ns) if saved_ns < total_ns else None


def estimate(total_ns: int, saved_ns: int, condition: str = "without it") -> str:
    ratio = speedup(total_ns, saved_ns)
    factor = f"{ratio:.1f}x" if ratio and ratio < 100 else "over 100x"
    return f" Estimate: {factor} faster {condition}."


def amount(process: Process, part_ns: int, windows: pl.DataFrame) -> str:
    """`34% of working time (58.1 ms a step)`."""
    share = percent(part_ns / (int(windows["duration_ns"].sum()) or 1))
    if not process.has_steps:
        return f"{share} of the capture ({duration(part_ns)})"
    return f"{share} of working time ({duration(part_ns / windows.height)} a step)"


def longest_phase(process: Process, phase: str) -> str | None:
    totals = process.phases.filter(PHASE == phase).group_by("name").agg(pl.sum("duration_ns"))
    return shorten(totals.sort("duration_ns", "name")["name"][-1], 70) if totals.height else None


def part_too_large(process: Process, rule: str, part: str, limit: float, subject: str, fix: str) -> Iterator[Finding]:
    """A warning if one part takes `limit` of the working time; a note if it is gone after the warm-up."""
    part_ns, total_ns = int(process.judged[f"{part}_ns"].sum()), int(process.judged["duration_ns"].sum())
    # Kernels that ran but were not recorded may have hidden all of it.
    is_blind = len(process.activity.launches) > 0 and not process.activity.has_launched_work
    if not part_ns or part_ns < limit * total_ns or is_blind:
        return
    name = longest_phase(process, part)
    later = process.judged.filter(~pl.col("warmup"))
    persists = later[f"{part}_ns"].sum() >= limit / 2 * int(later["duration_ns"].sum())
    yield Finding(
        rule=rule,
        severity="warning" if persists else "note",
        pid=process.pid,
        message=f"{subject} takes {amount(process, part_ns, process.judged)}{f', in {name}' if name else ''}."
        + (estimate(total_ns, part_ns) if persists else " Nearly all of it is in the warm-up."),
        evidence={"share": part_ns / total_ns, f"{part}_ns": part_ns, "estimated_speedup": speedup(total_ns, part_ns)},
        fix=process.activity.lexicon.fix(rule, None, fix),
        at_stake_ns=part_ns,
    )


GATE_ON_WORK = (
    "Gate the capture on working iterations: advance the profiler only after a pass that ran the model, or use "
    "traceql.capture.Capture, whose window idle passes cannot use up."
)

"""Two runs side by side, over their steady working steps."""

from collections import Counter

from traceql.analysis.tree.activity import IS_LAUNCHED_WORK
from traceql.analysis.digest import kernel_totals, median_ns
from traceql.analysis.statistics import ratio_interval
from traceql.analysis.steps.timed import UNKNOWN_IN_LOGS
from traceql.analysis.trace import Analysis
from traceql.model.settings import Thresholds
from traceql.model.summary import PARTS, ComparisonReport, Finding, KernelChange, RunSummary, Verdict
from traceql.model.wording import listing, plural, valid_unicode

_MOST_KERNELS = 20


def compare_runs(before: Analysis, after: Analysis, findings: tuple[list[Finding], list[Finding]]) -> ComparisonReport:
    old, new = _run(before), _run(after)
    speedup = old.median_ns / new.median_ns if old.median_ns and new.median_ns else None
    old_ns, new_ns = (analysis.main.steady["duration_ns"].to_list() for analysis in (before, after))
    verdict, reason, interval = _judge(old_ns, new_ns, speedup, after.limits)
    delta = {part: new.breakdown_ns[part] - old.breakdown_ns[part] if speedup else 0 for part in PARTS}
    if bool(old.unknown) != bool(new.unknown):  # a log's `other` holds what a trace would call compute
        delta["other"] += sum(delta[part] for part in UNKNOWN_IN_LOGS)
        delta |= dict.fromkeys(UNKNOWN_IN_LOGS, 0)
    return ComparisonReport(
        before=old,
        after=new,
        speedup=speedup,
        interval=interval,
        verdict=verdict,
        reason=reason,
        breakdown_delta_ns=delta,
        kernels=_kernel_changes(before, after) if speedup and not old.unknown and not new.unknown else [],
        findings_fixed=_only_in(*findings),
        findings_new=_only_in(*reversed(findings)),
        warnings=_warnings(before, after, findings),
    )


def _run(analysis: Analysis) -> RunSummary:
    steady = analysis.main.steady
    return RunSummary(
        path=valid_unicode(analysis.recording.path),
        format=analysis.meta.format,
        gpus=analysis.meta.gpus,
        steps=steady.height,
        warmup_steps=int(analysis.main.steps["warmup"].sum()),
        median_ns=median_ns(steady),
        breakdown_ns={part: round(steady[f"{part}_ns"].sum() / max(steady.height, 1)) for part in PARTS},
        unknown=UNKNOWN_IN_LOGS if analysis.main.is_log else [],
    )


def _judge(
    before: list[int], after: list[int], speedup: float | None, limits: Thresholds
) -> tuple[Verdict, str, tuple[float, float] | None]:
    if speedup is None:
        return (
            "unsure",
            "Without steps a faster run cannot be told from one with less work; name a range with --step.",
            None,
        )
    fewest = min(len(before), len(after))
    interval = ratio_interval(before, after) if fewest >= max(limits.compare_steps, 2) else None
    if before == after:
        return "same", "The step times are identical.", interval
    if interval is None:
        return "unsure", f"A run has only {plural(fewest, 'steady step')}; record {limits.compare_steps} or more.", None
    low, high = interval
    if low > 1 and speedup >= 1 + limits.compare_change:
        return "faster", "The whole interval lies above 1.", interval
    if high < 1 and 1 / speedup >= 1 + limits.compare_change:
        return "slower", "The whole interval lies below 1.", interval
    if 1 / (1 + limits.compare_same) <= low and high <= 1 + limits.compare_same:
        return "same", f"Any change is under {limits.compare_same:.0%}.", interval
    return "unsure", "The steps vary too much to tell; record more of them.", interval


def _per_step(analysis: Analysis) -> Counter[str]:
    process, steady = analysis.main, analysis.main.steady
    work = process.activity.gpu.filter(IS_LAUNCHED_WORK)
    step = process.step_of(work["launch_ns"]).fill_null(process.step_at(work["start_ns"]))
    totals = kernel_totals(work.filter(step.is_in(steady["step"].implode())))
    return Counter({total.name: total.total_ns // steady.height for total in totals})


def _kernel_changes(before: Analysis, after: Analysis) -> list[KernelChange]:
    """The largest changes, leaving out those under 5% of the kernel or 0.1% of all kernel time."""
    old, new = _per_step(before), _per_step(after)
    floor = max(old.total(), new.total()) / 1000
    changes = [
        KernelChange(
            name,
            "came" if name not in old else "went" if name not in new else "grew" if new[name] > old[name] else "shrank",
            old[name],
            new[name],
        )
        for name in {*old, *new}
        if abs(new[name] - old[name]) > max(floor, 0.05 * old[name])
    ]
    return sorted(changes, key=lambda change: (-abs(change.after_ns - change.before_ns), change.name))[:_MOST_KERNELS]


def _only_in(these: list[Finding], those: list[Finding]) -> list[Finding]:
    theirs = {finding.rule for finding in those if finding.severity != "note"}
    return list({f.rule: f for f in reversed(these) if f.severity != "note" and f.rule not in theirs}.values())[::-1]


def _warnings(before: Analysis, after: Analysis, findings: tuple[list[Finding], list[Finding]]) -> list[str]:
    old, new = before.meta, after.meta
    checks = [
        (
            old.gpus and new.gpus and old.gpus != new.gpus,
            f"The GPUs differ: {listing(old.gpus)} before, {listing(new.gpus)} after.",
        ),
        (
            old.world_size and new.world_size and old.world_size != new.world_size,
            f"The world sizes differ: {old.world_size} before, {new.world_size} after.",
        ),
        (old.format != new.format, "The formats differ, and each profiler adds its own overhead."),
        (
            before.main.activity.has_ops("python") != after.main.activity.has_ops("python"),
            "Only one run recorded Python stacks, which slow the host.",
        ),
    ]
    for side, analysis, own in zip(("before", "after"), (before, after), findings, strict=True):
        markers = analysis.main.markers
        checks.append((bool(markers and markers.inferred), f"The steps {side} are inferred; --step overrides that."))
        checks.append((any(f.rule == "incomplete-capture" for f in own), f"The capture {side} is incomplete."))
    return [text for applies, text in checks if applies]

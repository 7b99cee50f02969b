"""The sections of an inspection: the verdict, what to fix first, and then the facts."""

from collections.abc import Iterator
from statistics import mean

from msgspec.structs import replace

from traceql.analysis.jobs.overview import Shared, has_one_world, is_one_run, label_of, main_phase, name_of, spreads
from traceql.model.endings import DUMP
from traceql.model.findings import gain_words
from traceql.model.money import saving_words
from traceql.model.ranking import in_order
from traceql.model.summary import JobSummary, PlannedFix, Report, TraceSummary
from traceql.model.wording import duration, factor, number_runs, percent, plural, shorten
from traceql.reports import facts, phrases
from traceql.reports.sections import Bar, Block, Card, Fact, Grid, Headline, Section, Sentence, Slice

_IN_FULL = 3
_CLOCKS_APART_NS = 5_000_000  # less is what NTP leaves
_SKEWED = 0.9  # of the ranks' mean step; if the job's is shorter, they start it far apart
_ALL_KERNELS = 0.8  # of the critical path
_NEAR_ROOFLINE, _MOST_OF_THE_WORK = 0.5, 0.5  # real kernels seldom pass 0.7 of the makers' peaks
_LISTED, _LISTED_IN_FULL = 10, 200


def inspection_sections(report: Report, *, brief: bool, tables: bool = True) -> list[Section]:
    """`brief` is for one screen. Without `tables`, what they hold is cut down to a line each."""
    traces = report.traces
    if dumps := [trace for trace in traces if trace.format == DUMP]:
        return _with_dumps(report, dumps, brief=brief, tables=tables)
    if brief and 1 < len(traces) <= _IN_FULL and not is_one_run(traces):
        of_traces = (inspection_sections(Report(traces=[trace]), brief=True, tables=tables) for trace in traces)
        joint = [_card(Shared(finding, None)) for finding in report.findings]
        return [Section(None, joint), *(section for sections in of_traces for section in sections)]
    subject = traces[0].path if len(traces) == 1 else plural(len(traces), "trace")
    level, words = phrases.verdict(report)
    words += (
        f", MFU {traces[0].mfu:.{0 if traces[0].mfu >= 0.095 else 1}%}" if len(traces) == 1 and traces[0].mfu else ""
    )
    sections = [Section(None, [Headline(subject, level, words)]), *_findings(report, brief=brief)]
    if len(traces) == 1:
        return [
            *sections,
            *facts.sections(traces[0], tables=tables, outlook=_outlook(report)),
            Section(None, [_calls(job, report) for job in report.jobs]),
        ]
    return [*sections, Section(None, list(_job(report) if is_one_run(traces) else _listing(traces, brief=brief)))]


def _with_dumps(report: Report, dumps: list[TraceSummary], *, brief: bool, tables: bool) -> list[Section]:
    read = Section(None, [Fact("Dumps", f"ranks {number_runs(trace.rank or 0 for trace in dumps)}")])
    if others := [trace for trace in report.traces if trace.format != DUMP]:
        return [*inspection_sections(replace(report, traces=others), brief=brief, tables=tables), read]
    headline = Headline(plural(len(dumps), "flight recorder dump"), *phrases.verdict(report))
    return [Section(None, [headline]), *_findings(report, brief=brief), read]


def _gain(shared: Shared) -> float:
    return shared.finding.predicted_speedup or 0


def _card(shared: Shared, *, in_full: bool = True, place: int | None = None) -> Card:
    finding, body = shared.finding, phrases.body(shared)
    if place is None:
        return Card(
            finding.severity,
            f"{finding.severity}:",
            phrases.heading(shared),
            [body],
            finding.fix,
            in_full,
            finding.rule,
            finding.what if finding.severity == "note" else finding.message,
        )
    gain = " ".join(filter(None, (gain_words(_gain(shared), finding.speedup_range), "faster", finding.assumption)))
    body = f"{phrases.body(shared, finding.what)} Gain: {gain}{saving_words(finding.saves_per_day)}."
    return Card(
        finding.severity,
        f"{place}. {finding.severity}:",
        phrases.heading(shared),
        [body],
        finding.fix,
        in_full,
        finding.rule,
        body,
    )


def _findings(report: Report, *, brief: bool) -> Iterator[Section]:
    """Errors, then the three findings that gain most, then the rest."""
    shared = phrases.findings_of(report)
    least = 1 + min((trace.min_gain for trace in report.traces), default=0)
    errors = [entry for entry in shared if entry.finding.severity == "error"]
    gainful = [entry for entry in shared if entry.finding.severity != "error" and _gain(entry) >= least]
    plans = [job.plan for job in report.jobs if job.is_replayed] or [trace.plan for trace in report.traces]
    plan = plans[0] if len(plans) == 1 else []
    first = in_order(gainful, lambda each: (_gain(each), each.finding.effort), least)
    first = sorted(first, key=lambda each: not plan or each.finding.rule != plan[0].rule)[:_IN_FULL]
    rest = [entry for entry in shared if entry not in errors and entry not in first]
    unreadable = (
        []
        if brief
        else [Card("error", "unusable:", error.path, [error.message]) for error in report.errors[:_LISTED_IN_FULL]]
    )
    room = _IN_FULL if brief else len(shared)
    yield Section(
        None, [*unreadable, *(_card(entry, in_full=at < room) for at, entry in enumerate(errors[:_LISTED_IN_FULL]))]
    )
    room -= len(errors)
    cards = [_card(each, in_full=at < max(room, 1), place=at + 1) for at, each in enumerate(first)]
    yield Section("Fix first", [*cards, *(_plan(plan) if first else [])])
    room = 0 if brief and first and len(report.traces) > 1 else room - len(first)
    # A note that promises little, or that is about the job's other files, needs no more than a line of a screen.
    cards = [
        _card(
            entry,
            in_full=at < room
            and not (brief and entry.finding.severity == "note" and (len(shared) > 1 or _gain(entry))),
        )
        for at, entry in enumerate(rest[:_LISTED] if brief else rest)
    ]
    more = (
        [Sentence(f"--markdown and --json give all {len(shared):,} findings in full.")]
        if len(cards) < len(rest)
        else []
    )
    yield Section("Other findings" if first and not brief else None, [*cards, *more])


def _plan(plan: list[PlannedFix]) -> list[Block]:
    if len(plan) < 2:
        return []
    names = [fix.cause if fix.rule == "host-bound" else fix.rule for fix in plan]
    later = (f"adding {name} makes it {factor(fix.speedup)}" for name, fix in zip(names[1:], plan[1:], strict=True))
    return [
        Fact(
            "Together",
            f"{names[0]} gives {factor(plan[0].speedup)}; {'; '.join(later)} ({duration(plan[-1].after_ns)})",
        )
    ]


def _outlook(report: Report) -> str | None:
    """Where nothing is worth fixing, what limits the step."""
    (trace,) = report.traces
    if not trace.held_by or trace.plan or any(finding.severity != "note" for finding in trace.findings):
        return None
    top, opening = trace.held_by[0], f"No known remedy gains {percent(trace.min_gain)}"
    limits = {"compute": "arithmetic", "memory": "memory bandwidth"}
    at_limit = [operator for operator in trace.top_operators if (operator.efficiency or 0) >= _NEAR_ROOFLINE]
    shares = {
        name: sum(operator.share for operator in at_limit if operator.bound == bound) for bound, name in limits.items()
    }
    is_all_kernels = top.kind == "compute" and top.share >= _ALL_KERNELS
    if is_all_kernels and sum(shares.values()) >= _MOST_OF_THE_WORK:
        words = (
            f"{opening}: by the roofline the step is near its limit, the GPU's {max(shares, key=shares.__getitem__)}."
        )
    else:
        share, name = max(
            (holder.shares[0], holder.names[0]) if holder.names else (holder.share, holder.kind)
            for holder in trace.held_by
        )
        words = f"{opening}. The largest cost is {shorten(name, 50)}, {percent(share)} of the step."
    if is_all_kernels and trace.serving and main_phase(trace).phase == "decode":
        words += (
            " A server's choices from here: a larger batch (more tokens a second, each later), quantised weights or KV "
            "cache, which changes the output, or speculative decoding."
        )
    return words


def _calls(job: JobSummary, report: Report) -> Fact:
    left = f"; {plural(job.unmatched, 'more had', 'more had')} no counterpart on another rank" if job.unmatched else ""
    if not job.calls and not job.unmatched:
        return Fact("Calls", "the ranks make no collectives, so each is judged by itself")
    if not job.is_replayed:
        return Fact(
            "Calls",
            f"{job.calls:,} collectives matched{left}, so who waits is not known, and gains are each rank's own",
        )
    bound = "" if job.has_all_ranks else "at most "
    apart = max(job.clock_offsets_ns) - min(job.clock_offsets_ns)
    clocks = f"; the ranks' clocks are up to {duration(apart)} apart" if apart >= _CLOCKS_APART_NS else ""
    each = " a step" if any(trace.steps.count for trace in report.traces if trace.path in job.paths) else ""
    waiting, transfer = duration(job.wait_ns) + each, bound + duration(job.transfer_ns)
    times = f"on average a rank waits {waiting}, and spends {transfer} in transfer"
    return Fact("Calls", f"{plural(job.calls, 'collective')} matched{left}; {times}{clocks}")


def _job(report: Report) -> Iterator[Block]:
    traces = report.traces
    kernels = sum(trace.counts["kernels"] for trace in traces)
    frameworks = dict.fromkeys(name for trace in traces for name in trace.frameworks)
    yield Fact(
        "Captured", ", ".join([label_of(traces, by_rank=has_one_world(traces)), plural(kernels, "kernel"), *frameworks])
    )
    for index, spread in enumerate(spreads(traces)):
        phase = next((f"{main_phase(trace).phase}: " for trace in traces if trace.serving[1:]), "")
        yield Fact("" if index else "Steps", phase + phrases.spread(spread))
        bar = phrases.bar(spread.parts, spread.traces, on_gpu=kernels > 0, offloads=any(map(phrases.offloads, traces)))
        yield _with_waiting(bar, spread.parts["communication"] / spread.traces, report.jobs)
    for job in (job for job in report.jobs[:1] if job.is_replayed and job.step_ns and not report.jobs[1:]):
        of_ranks_ns = mean(sum(trace.steps.steady_breakdown_ns.values()) for trace in traces)
        if (job.step_ns or 0) < _SKEWED * of_ranks_ns and job.wait_ns:
            yield Fact(
                "Job", f"{duration(job.step_ns)} a step from the last rank's start, which is what gains are about"
            )
    yield from (_calls(job, report) for job in report.jobs[:_IN_FULL])


def _with_waiting(bar: Bar, communication_ns: float, jobs: list[JobSummary]) -> Bar:
    """Where the ranks' calls are matched, communication is known to be part transfer, and part waiting for a rank."""
    if len(jobs) != 1 or not jobs[0].is_replayed or not jobs[0].wait_ns:
        return bar
    waiting = jobs[0].wait_ns / (jobs[0].wait_ns + jobs[0].transfer_ns)
    shares = {("communication", "transfer"): 1 - waiting, ("waiting", "waiting"): waiting}
    slices: list[Slice] = []
    for piece in bar.slices:
        split = (
            Slice(*names, piece.share * share, duration(communication_ns * share)) for names, share in shares.items()
        )
        slices += split if piece.part == "communication" else [piece]
    return Bar(slices)


def _listing(traces: list[TraceSummary], *, brief: bool) -> Iterator[Block]:
    shown = sorted(traces, key=lambda trace: not trace.findings)[:_LISTED] if brief else traces
    rows = [
        (
            name_of(trace) if brief else trace.path,
            f"{trace.counts['kernels']:,}" if trace.has_timeline else "unknown",
            f"{trace.steps.count:,}",
            "-" if trace.steps.median_ns is None else duration(trace.steps.median_ns),
            ", ".join(dict.fromkeys(finding.rule for finding in trace.findings)),
        )
        for trace in shown
    ]
    if rows:
        yield Grid(("trace", "kernels", "steps", "median", "findings"), rows, text=(0, 4))
    if len(shown) < len(traces):
        yield Sentence(f"and {len(traces) - len(shown):,} more; --markdown and --json list them all.")

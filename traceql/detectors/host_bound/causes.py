"""The causes of `host-bound`, each with the starved time that it owns and its remedy."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import polars as pl

from traceql.analysis.replay.changes import Change, without
from traceql.analysis.steps.account import TimeAccount
from traceql.analysis.steps.host_time import after_blocking, blocked_operators, occupations
from traceql.analysis.steps.passes import served_batches
from traceql.analysis.timeline import intervals
from traceql.analysis.timeline.intervals import END, LENGTH, START
from traceql.analysis.timeline.sets import TimeSet
from traceql.analysis.tree.activity import IS_LAUNCHED_WORK, KIND
from traceql.detectors.host_bound.advice import CHORES, KNOWN, compiler_fix
from traceql.diagnosis.rule import Claim, Scope
from traceql.model.digest import Asked
from traceql.model.limits import LAUNCH_GAP_US
from traceql.model.names import Named
from traceql.model.ranking import Effort
from traceql.model.wording import duration, function_at, listing, percent, plural, shorten
from traceql.vocabulary import host

_NAMED_SHARE = 0.15  # of a cause's time, for a name to be given and its time to be part of the remedy
_START_UP_SHARE = 0.25  # of the starved time, from which start-up is worth a sentence
_MUCH_START_UP = 0.2  # of the judged time; so much bends every share and gain, though the GPU is mostly busy
_NEGLIGIBLE = 0.01  # of the longest name's time
_WORTH_NAMING = 0.05  # of the starved time
_MOST_SUM_OF_PARTS = 1.05  # times their time together; names that add up to more lie within each other
_WITH_FEW_GROUPS = 0.1  # gathering the parameters stays, and the launches go
_AT_BEST = "at best, with none of that host work"
_FOR_READS = (
    "Take that call out of the loop, or keep the values on the GPU and read them back once, so that the host can "
    "queue work ahead."
)
_FOR_UPLOADS = (
    "That call copies to the GPU and waits. Make the tensor on the GPU, or once before the loop. Or copy it from "
    "pinned memory with non_blocking=True, and synchronise only before that buffer is refilled."
)
_RECURRING = 2  # stalls in each step; one alone is the step's own end
_RECURRING_WITHOUT_STEPS = 10  # fewer in a whole capture may be start-up


def _large(rows: pl.DataFrame, key: str, time: pl.Expr) -> pl.DataFrame:
    totals = rows.group_by(key).agg(pl.len(), total=time.sum()).sort("total", key, descending=True)
    return totals.filter(pl.col("total") >= pl.min_horizontal(_NAMED_SHARE * pl.sum("total"), pl.max("total")))


class Starvation:
    """`gaps` is the set of times in the scope's windows at which the GPU was starved."""

    def __init__(self, scope: Scope, gaps: pl.DataFrame, *, is_warning: bool) -> None:
        assert scope.traced is not None
        self._scope, self._process, self._activity = scope, scope.traced, scope.traced.activity
        self._gaps, self._is_warning, self._starved_ns = gaps, is_warning, intervals.length(gaps)
        window = scope.window
        is_replayed = window and window.among(window.steps).height == scope.windows.height == scope.replayed.height
        self._work = window.account if window and is_replayed else TimeAccount(scope.traced, scope.windows)
        # A warning has to name its cause, even if an earlier note has blamed that time.
        self._blamed = intervals.EMPTY if is_warning else scope.blamed_time

    def claims(self) -> list[Claim]:
        """The one with most starved time comes first. Start-up has no remedy, so it stands alone or not at all."""
        known = list(self._known())
        if start_up := [
            claim for claim in known if not claim.remedy and 2 * claim.at_stake_ns >= max(self._starved_ns, 1)
        ]:
            is_much = start_up[0].at_stake_ns >= _MUCH_START_UP * self._scope.total_ns
            return start_up if self._is_warning or is_much else []
        claims = [
            *(claim for claim in known if claim.remedy),
            *self._host_work(),
            *(self._blocking_launches() if self._activity.launches_block else self._sync_stall()),
            *self._launch_bound(),
        ]
        claims.sort(key=lambda claim: -claim.at_stake_ns)
        if self._is_warning and not any(claim.at_stake_ns for claim in claims):
            return [self._unnamed_work(self._gaps)]
        return claims

    def _starved_in(self, times: pl.DataFrame) -> int:
        return intervals.length(intervals.intersect(self._gaps, times))

    def _claim(self, cause: str, times: pl.DataFrame, clause: str, fix: str, **evidence: object) -> Claim:
        own_ns = self._starved_in(times)
        waits = (
            f"{'No operator runs' if self._process.on_cpu else 'The GPU waits for the host'} for "
            f"{self._scope.amount(self._starved_ns)}"
        )
        if own_ns < (1 - _NAMED_SHARE) * self._starved_ns:
            waits += f"; for {duration(own_ns / self._scope.windows.height)} of that"
        else:
            waits += ":"
        if cause in ("io", "host-work"):
            chore = next((chore for chore in CHORES if re.search(chore.pattern, clause)), None)
            clause, fix = (f"{clause}, {chore.doing}", chore.fix) if chore else (clause, fix)
        return Claim(
            cause=cause,
            message=f"{waits} {clause}." if own_ns else f"{clause[0].upper()}{clause[1:]}.",
            fix=self._scope.fix(cause, fix),
            evidence=self._evidence | {"cause_share": own_ns / max(self._starved_ns, 1), **evidence},
            at_stake_ns=own_ns,
        )

    @cached_property
    def _evidence(self) -> dict[str, object]:
        short, whole = self._gaps.filter(LENGTH < self._launch_gap_ns), max(self._starved_ns, 1)
        names = [name for name, _ in self._doing(self._gaps)]
        shares = {"short_gap_share": intervals.length(short), "stall_share": intervals.length(self._stalls)}
        return {"operator": None, "ranges": names} | {key: ns / whole for key, ns in shares.items()}

    @property
    def _a_step(self) -> str:
        return " a step" if self._process.has_steps else ""

    @property
    def _launch_gap_ns(self) -> float:
        return LAUNCH_GAP_US(self._scope.limits) * 1000

    def _doing(self, times: pl.DataFrame) -> list[tuple[str, float]]:
        return [
            (shorten(name, 70), share)
            for name, share in occupations(self._process, times)[:3]
            if share >= _WORTH_NAMING
        ]

    def _names(self, rows: pl.DataFrame) -> str:
        """Several are each given their part of the starved time, unless one lies within another."""
        totals = rows.with_columns(total=intervals.covered(self._gaps, rows)).group_by("name").agg(pl.sum("total"))
        totals = totals.filter(pl.col("total") >= _NEGLIGIBLE * pl.max("total"))
        named = totals.sort("total", "name", descending=True).rows()
        are_parts = len(named) > 1 and totals["total"].sum() <= _MOST_SUM_OF_PARTS * self._starved_in(
            intervals.union(rows)
        )
        return listing(
            shorten(name, 70) + (f" ({duration(ns / self._scope.windows.height)})" if are_parts else "")
            for name, ns in named
        )

    def _function(self, rows: pl.DataFrame) -> str | None:
        """The user's line that fills the rows."""
        frame = re.match(host.PYTHON_FUNCTION, self._process.foreground.function_in(TimeSet.of(rows)) or "")
        return function_at(frame[3], frame[1], frame[2]) if frame else None

    def _unblamed(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.filter(intervals.mostly_outside(self._blamed, rows)) if self._blamed.height else rows

    def _known(self) -> Iterator[Claim]:
        for cause, rows in self._work.causes.items():
            if (rows := self._unblamed(rows)).is_empty():
                continue
            (doing, fix, effort), large, times = (
                KNOWN[cause],
                _large(rows, "name", LENGTH).head(2),
                intervals.union(rows),
            )
            calls = self._names(rows.join(large, on="name", how="semi"))
            claim = self._claim(cause, times, f"the host is {doing}, in {calls}", fix or compiler_fix(rows))
            if cause == "cold-start":
                yield replace(claim, instances=rows)
                continue
            remedy, assumption = Change(host_time=times), "without those calls"
            if cause == "allocator":  # a call that frees memory waits for the GPU too, and goes with its wait
                remedy = without(*(f"^{re.escape(name)}$" for name in large["name"]))
            elif cause == "optimizer-groups":
                remedy = Change(host_factors=times.with_columns(factor=_WITH_FEW_GROUPS))
                assumption = f"if the optimizer then takes {percent(_WITH_FEW_GROUPS)} of its time on the host"
            yield replace(claim, instances=rows, remedy=remedy, effort=effort, assumption=assumption)

    @cached_property
    def _transfers(self) -> Named:
        """The copies between host and GPU, each with the time of its call."""
        return Named(self._activity.gpu.lazy().filter(KIND == "transfer").select("name", "launch_ns").collect())

    @cached_property
    def _before_batch(self) -> pl.DataFrame:
        """Unmarked stretches that end as a batch is copied, or lie between the steps' own ranges."""
        unmarked, markers = self._unblamed(self._work.unmarked), self._process.markers
        if unmarked.is_empty() or markers is None:
            return unmarked.clear()
        uploads = self._transfers.matching(host.UPLOAD)["launch_ns"]
        is_followed = intervals.count_in(uploads, unmarked.select(start_ns=START + LENGTH // 2, end_ns=END + 1)) > 0
        is_between = intervals.mostly_outside(intervals.union(markers.ranges), unmarked)
        rows = unmarked.with_columns(is_followed=is_followed, is_between=is_between & (not markers.inferred))
        return rows.filter(pl.col("is_followed") | pl.col("is_between"))

    @cached_property
    def _stalls(self) -> pl.DataFrame:
        """The gaps that blocking calls leave behind them, unless what follows has a name or a likelier cause."""
        if self._activity.launches_block:  # then every gap follows one, and no single call is to blame
            return intervals.EMPTY
        stalls = after_blocking(self._process, self._gaps)
        owned = intervals.union(
            self._work.parts, *self._work.causes.values(), self._work.named, self._before_batch, self._blamed
        )
        stalls = stalls.filter(intervals.mostly_outside(owned, stalls))
        # An engine has to read each pass's tokens back.
        passes = served_batches(self._activity)
        least = _RECURRING * max(
            intervals.within(self._work.span, passes["start_ns"]).sum(), self._scope.windows.height
        )
        if stalls["call_ns"].n_unique() >= (least if self._process.has_steps else _RECURRING_WITHOUT_STEPS):
            return stalls.with_columns(recurs=True)
        long = stalls.filter(LENGTH >= self._launch_gap_ns)
        is_plain = passes.is_empty() and 2 * intervals.length(long) > self._starved_ns
        return (long if is_plain else long.clear()).with_columns(recurs=False)

    def _sync_stall(self) -> Iterator[Claim]:
        # Between GPUs, a sync is how one gets the other's results.
        if (stalls := self._stalls).is_empty() or len(self._activity.devices) > 1:
            return
        operators = _large(stalls, "operator", LENGTH)["operator"]
        stalls, blocking = stalls.filter(pl.col("operator").is_in(operators.implode())), self._work.blocking
        calls = blocking.with_columns(operator=blocked_operators(self._process, blocking["start_ns"]))
        calls = calls.filter(pl.coalesce("operator", "name").cast(pl.String).is_in(operators.implode())).sort(START)
        count = round(stalls["call_ns"].n_unique() / self._scope.windows.height)
        often = f" {count:,} times{self._a_step}" if stalls["recurs"][0] else ""
        clause = f"nothing is queued because the host blocks in {listing(map(shorten, operators), 2)}{often}"
        fix = _FOR_UPLOADS if self._are_uploads(stalls) else _FOR_READS
        limit = "with one such call a step at most" if self._process.has_steps else "without those calls"
        if stalls["recurs"][0] and self._process.has_steps:  # the step's last one stays, as for logging its loss
            calls = calls.filter(pl.lit(self._process.step_of(calls["start_ns"])).diff(-1) == 0)
        yield replace(
            self._claim("sync-stall", intervals.union(stalls), clause, fix, operator=shorten(operators[0])),
            remedy=Change(unblocked=intervals.union(calls)),
            assumption=limit if stalls["recurs"][0] else "without the blocking call",
            instances=stalls.select(start_ns="call_ns", end_ns=END, name="operator"),
        )

    def _are_uploads(self, stalls: pl.DataFrame) -> bool:
        """Whether most of the blocking calls wait for a copy to the GPU that was just made, and for none from it."""
        calls = stalls.select(start_ns=pl.col("call_ns") - round(self._launch_gap_ns), end_ns=pl.col("call_ns") + 1)
        uploads, downloads = (
            intervals.count_in(rows["launch_ns"], calls)
            for rows in (self._transfers.matching(host.UPLOAD), self._transfers.matching("^", unless=host.UPLOAD))
        )
        return 2 * int(((uploads > 0) & (downloads == 0)).sum()) > stalls.height

    def _blocking_launches(self) -> Iterator[Claim]:
        times = intervals.union(self._activity.blocking_launches)
        kernels = self._activity.gpu.filter(IS_LAUNCHED_WORK)
        waking_up = intervals.union(kernels.select(start_ns=END, end_ns=self._activity.of_launch("end_ns", kernels)))
        clause = "each launch returns only when its kernel is over, so the host cannot queue work ahead"
        fix = "Unset CUDA_LAUNCH_BLOCKING, or the like setting of this device's runtime, and record again."
        yield replace(
            self._claim("blocking-launches", times, clause, fix),
            remedy=Change(unblocked=times, host_time=intervals.intersect(waking_up, times)),
            effort=Effort.SETTING,
            assumption="if launches returned at once",
            instances=intervals.intersect(self._gaps, times),
            has_one_place=False,
        )

    def _host_work(self) -> Iterator[Claim]:
        unmarked = self._unblamed(self._work.unmarked)
        unmarked = unmarked.filter(intervals.mostly_outside(intervals.union(self._stalls), unmarked))
        rows = pl.concat([self._unblamed(self._work.named), unmarked], how="diagonal")
        if rows.is_empty():
            return
        starved = intervals.covered(self._gaps, rows)
        rows = rows.with_columns(weight=starved if starved.sum() else LENGTH)
        large = _large(rows, "name", pl.col("weight"))
        if 2 * large["total"].sum() < rows["weight"].sum() or large["name"][0] is None:
            yield self._unnamed_work(intervals.union(unmarked if large["name"][0] is None else rows))
            return
        rows = rows.join(large.drop_nulls("name"), on="name", how="semi")
        names, function = self._names(rows), self._function(rows)
        if function and function.partition(" (")[2].partition(":")[0] not in names:
            names = (
                f"{function}, within {names}" if large.height == 1 else f"{names}; the largest part is in {function}"
            )
        elsewhere = "another thread" if self._process.on_cpu else "another thread or onto the GPU"
        fix = f"Make {function or 'that work'} faster, run it less often, or move it to {elsewhere}."
        claim = self._claim("host-work", intervals.union(rows), f"the host is in {names}", fix)
        yield replace(
            claim,
            remedy=Change(host_time=intervals.union(rows)),
            assumption="without that work",
            instances=rows,
            has_one_place=not function,
        )

    def _unnamed_work(self, times: pl.DataFrame) -> Claim:
        before_batch = intervals.overlapping(self._before_batch, times)
        if 2 * intervals.length(before_batch) > intervals.length(times):
            times = intervals.union(before_batch)
            is_between, is_followed = before_batch.select(pl.col("is_between", "is_followed").mean() > 0.5).row(0)
            places = ["between steps"] if is_between else []
            if is_followed:
                places.append("just before the batch is copied, so probably in the data loader")
            clause = f"the host is in unmarked code {', '.join(places)}"
            fix = 'To be sure, wrap the fetch in torch.profiler.record_function("data"); then raise num_workers.'
            fix = (
                fix if is_followed else "Put torch.profiler.record_function or NVTX ranges around it to see what it is."
            )
        else:
            start_up = intervals.union(*(rows for cause, rows in self._work.causes.items() if cause == "cold-start"))
            share = int(intervals.covered(start_up, self._gaps).sum()) / max(self._starved_ns, 1)
            seen = intervals.union(times, start_up) if share >= _START_UP_SHARE else times
            starved = intervals.intersect(self._gaps, seen)
            doing = self._doing(starved if starved.height else seen)
            names = [f"{name} ({percent(part)})" for name, part in doing]
            if sum(part for _, part in doing) < 0.5:
                names.append("unmarked or scattered code")
            clause = f"the host is in {', '.join(names)}"
            fix = "Put ranges around the parts of that work, or record with --with-stack, to see which of them is slow."
            if self._process.on_cpu:
                fix = "Record with --with-stack, or put record_function ranges around that work, to see what it is."
            if share >= _START_UP_SHARE:
                fix = (
                    f"{percent(share)} of the wait is start-up, such as compilers and module loads: profile "
                    f"after a warm-up. {fix}"
                )
                return replace(
                    self._claim("host-work", seen, clause, fix),
                    remedy=Change(host_time=seen),
                    assumption=_AT_BEST,
                    instances=starved,
                )
        return replace(
            self._claim("host-work", times, clause, fix),
            remedy=Change(host_time=times),
            assumption=_AT_BEST,
            instances=times,
        )

    def _launch_bound(self) -> Iterator[Claim]:
        launches = self._activity.launches
        count = int(intervals.within(self._work.span, launches).sum())
        graphs = self._activity.api_calls.matching(host.GRAPH_LAUNCH)["start_ns"]
        replays = int(intervals.within(self._work.span, graphs).sum())
        recorded = int(self._scope.windows["kernels"].sum()) if self._process.has_steps else self._activity.gpu.height
        # Most of its kernels come from graphs already, or a rule about the engine's graphs has that time.
        if count == replays or (replays and (2 * (count - replays) < recorded or self._blamed.height)):
            return
        times = intervals.subtract(self._work.span, intervals.union(self._work.not_overhead, self._stalls))
        starved = intervals.intersect(self._gaps, times)
        short = intervals.length(starved.filter(LENGTH < self._launch_gap_ns)) / max(intervals.length(starved), 1)
        clause = f"the host is making {plural(round(count / self._scope.windows.height), 'launch', 'launches')}"
        clause += f"{self._a_step}, one by one"
        clause += f", with gaps mostly under {self._launch_gap_ns / 1000:g} us" if short > 0.5 else ""
        is_compiled = self._activity.ops.has(host.COMPILED_REGION) or self._activity.kernels.has(
            "^triton_(poi|red|per)_"
        )
        how = (
            'compile with mode="reduce-overhead", which adds CUDA graphs'
            if is_compiled
            else "use CUDA graphs or torch.compile"
        )
        fix = (
            f"Launch fewer, larger kernels: {'bring the rest into the graphs' if replays else how}, or use a "
            "larger batch."
        )
        assumption = "if launching cost nothing, as in a CUDA graph"
        if self._shapes_change():
            fix, assumption = (
                f"{fix} Its shapes change from step to step, so pad them to a few sizes first.",
                f"{assumption} of fixed shapes",
            )
        claim = self._claim("launch-bound", times, clause, fix)
        yield replace(
            claim,
            fix=fix
            if len(graphs)
            else self._scope.fix("launch-bound", fix, replaced=True),  # an engine's advice is to turn graphs on
            remedy=Change(Asked(graphs=True)),
            effort=Effort.REDESIGN,
            assumption=assumption,
            instances=starved,
            has_one_place=False,
        )

    def _shapes_change(self) -> bool:
        steps, operators = self._scope.windows, self._activity.ops.frame
        if steps["phase"][0] in ("prefill", "mixed"):
            return True
        if steps.height < 2 or not operators["input_dims"].count():
            return False
        products = self._activity.ops.matching(host.MATRIX_OP, columns=["start_ns", "input_dims"])
        products = products.filter(intervals.within(self._work.span, products["start_ns"]))
        shapes = products.group_by(self._process.step_of(products["start_ns"])).agg(
            pl.col("input_dims").to_physical().unique().sum()
        )
        return 2 * shapes["input_dims"].n_unique() > max(shapes.height, 2)

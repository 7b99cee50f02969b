"""Steps from a log's timers, which are durations without a place in time."""

import polars as pl

from traceql.analysis.lexicon import Lexicon
from traceql.analysis.steps.phases import NAMED_PHASES, PHASE
from traceql.analysis.steps.tiling import DURATION
from traceql.model.names import search

UNKNOWN_IN_LOGS = ["compute", "communication"]
_PARTS = {"weight_sync": ["weight_sync"], "offload": ["sleep", "wake", "offload"], "data": ["data"]}


def timed_phases(timers: pl.DataFrame, lexicon: Lexicon) -> pl.DataFrame:
    """The timers that name a `phase`, each less the time of such timers inside it."""
    timers = timers.with_columns(pl.col("name", "within").cast(pl.String))
    names = timers["name"].unique()
    phase_of = {name: phase for phase in NAMED_PHASES for name in names.filter(search(names, lexicon.pattern(phase)))}
    within = dict(timers.drop_nulls("within").select("name", "within").unique(maintain_order=True).rows())

    def enclosing_phase(name: str | None) -> str | None:
        for _ in range(len(within) + 1):
            if name is None or name in phase_of:
                return name
            name = within.get(name)
        return None

    owners = {name: enclosing_phase(name) for name in timers["within"].unique().drop_nulls()}
    own = timers.filter(pl.col("name").is_in(list(phase_of)))
    owner = pl.col("within").replace_strict(owners, default=None, return_dtype=pl.String)
    nested = own.select("position", name=owner, duration_ns=-DURATION).drop_nulls()
    totals = pl.concat([own.select(nested.columns), nested]).group_by("position", "name", maintain_order=True)
    phase = pl.col("name").replace_strict(phase_of, default=None, return_dtype=pl.String)
    return totals.agg(DURATION.sum().clip(lower_bound=0)).with_columns(phase=phase)


def log_steps(timers: pl.DataFrame, phases: pl.DataFrame) -> pl.DataFrame:
    """Time that no named timer claims is `other`: a log cannot tell compute from communication or waiting."""
    parts = phases.group_by("position").agg(
        DURATION.filter(PHASE.is_in(wanted)).sum().alias(f"{part}_ns") for part, wanted in _PARTS.items()
    )
    claimed = pl.sum_horizontal(f"{part}_ns" for part in _PARTS)
    return (
        timers.filter(pl.col("name").is_in(["step", "idle"]))
        .join(parts, on="position", how="left", maintain_order="left")
        .with_columns(pl.col([f"{part}_ns" for part in _PARTS]).fill_null(0))
        .with_columns(pl.max_horizontal(DURATION, claimed), idle=pl.col("name") == "idle")
        .with_columns(
            name=pl.format("step {}", "step"),
            step="position",
            start_ns=DURATION.cum_sum() - DURATION,
            end_ns=DURATION.cum_sum(),
            host_ns=DURATION,
            other_ns=DURATION - claimed,
            lost=False,
        )
    )

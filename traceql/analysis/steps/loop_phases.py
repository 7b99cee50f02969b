"""A trace's steps, divided into forward, backward, the optimizer and the rest."""

from collections.abc import Iterator

import polars as pl

from traceql.analysis.steps.activities import on_threads, role_set
from traceql.analysis.timeline import intervals
from traceql.analysis.timeline.intervals import END, LENGTH, START
from traceql.analysis.tree.activity import IS_COMPUTE, IS_LAUNCHED_WORK, Activity
from traceql.model.names import Named, any_of
from traceql.vocabulary import host

NAME = pl.col("name")


def loop_phases(
    activity: Activity, steps: pl.DataFrame, activities: pl.DataFrame, threads: list[int] | None
) -> pl.DataFrame:
    """Rows of `step`, `name` and `duration_ns`. As a step does, a phase lasts until the work that it launched ends."""
    spans = phase_spans(activity, steps, activities, threads)
    return spans.group_by("step", "name", maintain_order=True).agg(duration_ns=LENGTH.sum())


def phase_spans(
    activity: Activity, steps: pl.DataFrame, activities: pl.DataFrame, threads: list[int] | None
) -> pl.DataFrame:
    """Tile the steps with their phases: rows of `step`, `name`, `start_ns` and `end_ns`, in the order of time."""

    def named(name: str, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.select(START, END, name=pl.lit(name)).drop_nulls()

    forward = activity.ranges.matching(any_of((host.FORWARD, host.FORWARD_PART)))
    backward = activity.ranges.matching(any_of((host.BACKWARD, host.BACKWARD_PART)))
    autograd = activity.annotations(host.BACKWARD_OP)
    collating = intervals.union(activity.ranges.matching(host.LOOP_PHASES["collating"]))  # which a loader does
    marked = pl.concat(
        [
            named("forward", on_threads(forward, threads)),
            named("backward", intervals.union(on_threads(backward, threads), autograd)),
            named("optimizer", activity.annotations(host.OPTIMIZER_STEP)),
            *(named(phase, on_threads(rows, threads)) for phase, rows in _other_phases(activity)),
            activities.select(START, END, name="role").filter(~NAME.is_in(["cpu_optimizer", "data"])),
            named("data", intervals.subtract(role_set(activities, ["data"]), collating)),
        ]
    )
    passes = steps.select(start_ns="host_start_ns", end_ns=pl.col("host_start_ns") + pl.col("host_ns"))
    marked = intervals.outermost(marked)
    edges = pl.concat([rows[side] for rows in (marked, passes) for side in ("start_ns", "end_ns")]).unique().sort()
    pieces = pl.DataFrame({"start_ns": edges, "end_ns": edges.shift(-1)}).drop_nulls()
    index = intervals.containing(passes, pieces["start_ns"])
    pieces = pieces.with_columns(
        name=intervals.innermost(marked, pieces["start_ns"])["name"],
        **{
            ours: steps[theirs].gather(index)
            for ours, theirs in (("step", "step"), ("first", "start_ns"), ("last", "end_ns"))
        },
        serves=steps["phase"].gather(index),
    ).drop_nulls("step")
    before, after = NAME.forward_fill().over("step"), NAME.backward_fill().over("step")
    leads_to_backward = (
        pl.when(NAME.is_in(["backward", "optimizer"])).then(NAME).backward_fill().over("step") == "backward"
    )
    # Between two backward operators the autograd engine is at work, unless the model has run again meanwhile.
    ran_model = intervals.count_in(_signs_of_the_model(activity, autograd), pieces) > 0
    unmarked = (
        pl.when((before == "backward") & (after == "backward") & ~pl.lit(ran_model))
        .then(pl.lit("backward"))
        .when(
            leads_to_backward
            & forward.is_empty()
            & pl.lit(intervals.count_in(activity.model_ops["start_ns"], pieces) > 0)
        )
        .then(pl.lit("forward"))
        .otherwise(pl.col("serves").fill_null("other"))
    )
    work = activity.gpu.filter(IS_LAUNCHED_WORK)
    ends = work.group_by(index=intervals.containing(pieces, work["launch_ns"])).agg(
        work_end=END.filter(IS_COMPUTE).max(), work_start=START.filter(IS_COMPUTE).min(), collectives_end=END.max()
    )
    pieces = (
        pieces.with_columns(name=pl.coalesce(NAME, unmarked))
        .with_row_index()
        .join(ends, on="index", how="left", maintain_order="left")
    )
    # A phase's collectives prolong it only until later work begins, since from then on they are hidden.
    hidden_from = pl.col("work_start").shift(-1).backward_fill().over("step")
    exposed_end = pl.when(pl.col("collectives_end") > hidden_from).then(hidden_from).otherwise("collectives_end")
    reached = pl.max_horizontal(END, "work_end", exposed_end).cum_max().over("step").clip("first", "last")
    pieces = pieces.with_columns(reached=reached).with_columns(
        start_ns=pl.col("reached").shift(1).over("step").fill_null(pl.col("first")), end_ns="reached"
    )
    stretches = pieces.filter(LENGTH > 0).group_by("step", "name", run=NAME.rle_id(), maintain_order=True)
    return stretches.agg(START.first(), END.last()).drop("run")


def _signs_of_the_model(activity: Activity, autograd: pl.DataFrame) -> pl.Series:
    """When a matrix operator began or, as custom layers have none, when the optimizer's thread launched a kernel.

    On a GPU autograd has threads of its own, and the loop's thread waits for them.
    """
    products = activity.ops.matching(host.MATRIX_OP)["start_ns"]
    loop = set(activity.annotations(host.OPTIMIZER_STEP)["tid"].unique()) - set(autograd["tid"].unique())
    if not loop:
        return products
    launches = activity.api_calls.matching(host.LAUNCH, columns=["start_ns", "tid"])
    return pl.concat([products, on_threads(launches, list(loop))["start_ns"]])


def _other_phases(activity: Activity) -> Iterator[tuple[str, pl.DataFrame]]:
    if (rows := Named(activity.annotations(any_of(host.LOOP_PHASES.values())))).frame.height:
        yield from ((phase, rows.matching(pattern)) for phase, pattern in host.LOOP_PHASES.items())

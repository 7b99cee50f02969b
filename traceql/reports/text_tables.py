"""Steps, query results and comparisons in a terminal, and query results as CSV."""

from typing import TYPE_CHECKING

from traceql.reports import phrases
from traceql.reports.terminal import STYLES, Screen
from traceql.model.summary import PARTS, ComparisonReport
from traceql.model.wording import duration, percent, plural, shorten

if TYPE_CHECKING:
    import polars as pl

_HEADINGS = {"communication": "comm", "weight_sync": "sync"}
_MARKS = {"idle": "idle", "lost": "lost kernels", "warmup": "warm-up", "outlier": "outlier"}
_SHOWN_ROWS = 1000


def steps_text(screen: Screen, steps: "pl.DataFrame") -> None:
    """A row a step; a long run of idle steps takes one row."""
    import polars as pl

    parts = [part for part in PARTS if steps.filter(~pl.col("idle"))[f"{part}_ns"].sum()]
    several = steps["pid"].n_unique() > 1
    run = pl.struct("pid", "idle").rle_id()
    folded = pl.col("idle") & (pl.len().over("run") > 5)
    steps = steps.with_columns(run=run).with_columns(last=pl.when(folded).then(pl.max("step").over("run")))
    steps = steps.with_columns(pl.when(folded).then(pl.sum("duration_ns").over("run")).otherwise("duration_ns"))
    rows = [
        (
            *([str(step["pid"])] if several else []),
            str(step["step"]) + (f"-{step['last']}" if step["last"] else ""),
            step["name"] or "",
            duration(step["duration_ns"]),
            *("" if step["idle"] else percent(step[f"{part}_ns"] / (step["duration_ns"] or 1)) for part in parts),
            " ".join(mark for flag, mark in _MARKS.items() if step[flag]),
        )
        for step in steps.filter(pl.col("last").is_null() | pl.col("run").is_first_distinct()).iter_rows(named=True)
    ]
    header = (*(["pid"] if several else []), "step", "name", "time", *(_HEADINGS.get(p, p) for p in parts), "")
    screen.table(header, rows, left=(header.index("name"), len(header) - 1))


def frame_text(screen: Screen, frame: "pl.DataFrame") -> None:
    def cell(value: object) -> str:
        return "null" if value is None else f"{value:.6g}" if isinstance(value, float) else shorten(str(value), 100)

    rows = [[cell(value) for value in row] for row in frame.head(_SHOWN_ROWS).iter_rows()]
    left = [index for index, dtype in enumerate(frame.dtypes) if not dtype.is_numeric()]
    screen.table(frame.columns, rows, left=left, fit=screen.console.is_terminal)
    if frame.height > _SHOWN_ROWS:
        screen.line(f"{plural(frame.height, 'row')} in all; --csv and --json print every one.")


def frame_csv(frame: "pl.DataFrame", *, for_terminal: bool) -> str:
    """A quote before text that a spreadsheet would run as a formula keeps it text."""
    import polars as pl

    nested = [name for name, dtype in frame.schema.items() if dtype.is_nested()]
    frame = frame.with_columns(pl.struct(name).struct.json_encode().alias(name) for name in nested)
    text = pl.col(pl.String).str.replace(r"^(\s*[=+\-@]|[\t\r])", "'$1")
    controls = r"[\x00-\x1f\x7f-\x9f]" if for_terminal else r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
    return frame.with_columns(text.str.replace_all(controls, "\ufffd")).write_csv()


def comparison_text(screen: Screen, report: ComparisonReport) -> None:
    screen.line((phrases.comparison_headline(report), STYLES[phrases.VERDICT_LEVELS[report.verdict]]))
    if rows := phrases.comparison_rows(report):
        screen.line()
        screen.table(phrases.COMPARISON_HEADER, rows, left=(0,))
    screen.line()
    for note in phrases.comparison_notes(report):
        screen.paragraph(note, indent=2)

"""A query's result in a terminal, and as CSV."""

import polars as pl

from traceql.model.wording import plural, shorten
from traceql.reports.sections import Grid
from traceql.reports.terminal import Screen

SHOWN_ROWS = 1000


def show_frame(frame: pl.DataFrame) -> None:
    def cell(value: object) -> str:
        return "null" if value is None else f"{value:.6g}" if isinstance(value, float) else shorten(str(value), 100)

    screen = Screen()
    rows = [[cell(value) for value in row] for row in frame.head(SHOWN_ROWS).iter_rows()]
    text = [index for index, dtype in enumerate(frame.dtypes) if not dtype.is_numeric()]
    screen.grid(Grid(frame.columns, rows, text), fit=screen.console.is_terminal)
    if frame.height > SHOWN_ROWS:
        screen.line(f"{plural(frame.height, 'row')} in all; --csv and --json print every one.")


def frame_csv(frame: pl.DataFrame, *, for_terminal: bool) -> str:
    """A quote before text that a spreadsheet would run as a formula keeps it text."""
    nested = [name for name, dtype in frame.schema.items() if dtype.is_nested()]
    frame = frame.with_columns(pl.struct(name).struct.json_encode().alias(name) for name in nested)
    text = pl.col(pl.String).str.replace(r"^(\s*[=+\-@]|[\t\r])", "'$1")
    controls = r"[\x00-\x1f\x7f-\x9f]" if for_terminal else r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
    return frame.with_columns(text.str.replace_all(controls, "\ufffd")).write_csv()

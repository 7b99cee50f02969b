"""Lines for a terminal or a pipe. Text is never parsed as markup, and control codes are spelled out."""

import io
import textwrap
from collections.abc import Callable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from traceql.model.wording import printable, shorten

STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan", "ok": "bold green"}
_WIDEST = 110
_LABEL = 10


class Screen:
    def __init__(self, console: Console | None = None) -> None:
        self.console = console or Console(highlight=False)
        self.width = max(40, min(self.console.width, _WIDEST)) if self.console.is_terminal else 80
        self.has_unicode = self.console.encoding.startswith("utf")

    def line(self, *spans: str | tuple[str, str]) -> None:
        safe = ((printable(span), "") if isinstance(span, str) else (printable(span[0]), span[1]) for span in spans)
        self.console.print(Text.assemble(*safe), soft_wrap=True)

    def paragraph(self, text: str, lead: str = "", style: str = "", indent: int | None = None) -> None:
        """`lead` opens the first line, and the others hang under the text."""
        indent = len(lead) if indent is None else indent
        lines = textwrap.wrap(
            printable(text),
            self.width,
            initial_indent=lead,
            subsequent_indent=" " * indent,
            break_on_hyphens=False,
            break_long_words=any(len(word) > self.width - indent for word in printable(text).split()),
        ) or [lead]
        self.line((lead, style), lines[0][len(lead) :])
        for line in lines[1:]:
            self.line(line)

    def field(self, label: str, text: str) -> None:
        self.paragraph(text, label.ljust(_LABEL), "bold")

    def field_line(self, label: str, *spans: str | tuple[str, str]) -> None:
        self.line((label.ljust(_LABEL), "bold"), *spans)

    @property
    def field_width(self) -> int:
        return self.width - _LABEL

    def table(
        self, header: Sequence[str], rows: Sequence[Sequence[str]], *, left: Sequence[int], fit: bool = True
    ) -> None:
        """The columns in `left` hold text, and give way if the table must fit."""
        cells = [[printable(cell) for cell in row] for row in (header, *rows)]
        widths = [max(cell_len(row[column]) for row in cells) for column in range(len(header))]
        while fit and left and sum(widths) + 2 * len(widths) - 2 > self.width and max(widths[c] for c in left) > 12:
            widths[max(left, key=widths.__getitem__)] -= 1
        for index, row in enumerate(cells):
            fitted = ((shorten(cell, width), width) for cell, width in zip(row, widths, strict=True))
            padded = (
                cell + " " * (width - cell_len(cell)) if column in left else cell.rjust(width)
                for column, (cell, width) in enumerate(fitted)
            )
            self.line(("  ".join(padded).rstrip(), "" if index else "bold"))


def plain(draw: Callable[[Screen], None]) -> str:
    text = io.StringIO()
    draw(Screen(Console(file=text, force_terminal=False, force_jupyter=False, color_system=None)))
    return text.getvalue().rstrip()

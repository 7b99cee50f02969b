"""Sections as HTML without scripts, for Jupyter and as the text of a page."""

from collections.abc import Iterable

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from traceql.model.wording import percent, printable
from traceql.reports.phrases import COLOURS
from traceql.reports.sections import Section


def _as_text(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


TEMPLATES = Environment(
    loader=PackageLoader("traceql.reports", "page"),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals |= {"colours": COLOURS, "percent": percent}
TEMPLATES.filters["kind"] = lambda block: type(block).__name__


def fragment(sections: Iterable[Section], *, styled: bool = True) -> str:
    """A page brings the style once, for all its fragments."""
    shown = [section for section in sections if section.blocks]
    return TEMPLATES.get_template("sections.html").render(sections=shown, styled=styled)

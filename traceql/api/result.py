"""What every result can do: be JSON, Markdown, text and HTML."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

import msgspec

from traceql.reports.markdown import markdown
from traceql.reports.sections import Section
from traceql.reports.terminal import Screen, plain

Data = TypeVar("Data")


class Result(ABC, Generic[Data]):
    def __init__(self, report: Data) -> None:
        self.report = report  # not public

    @abstractmethod
    def _sections(self, *, brief: bool) -> list[Section]: ...

    def to_dict(self) -> dict[str, Any]:
        """What the command prints with `--json`."""
        report: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self.report))
        return report

    def to_markdown(self) -> str:
        return markdown(self._sections(brief=False))

    def show(self) -> None:
        """Print it as the command does."""
        Screen().show(self._sections(brief=True))

    def __repr__(self) -> str:
        return plain(self._sections(brief=True))

    def _repr_html_(self) -> str:
        from traceql.reports.html import fragment  # Jinja takes 40 ms to import

        return fragment(self._sections(brief=False))

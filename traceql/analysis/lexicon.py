"""The vocabulary as it applies to one trace: which frameworks it shows, and the user's own names on top."""

from collections.abc import Iterable
from functools import cached_property

import polars as pl

from traceql.model.names import search
from traceql.model.settings import Names
from traceql.vocabulary import COLLECTIVE_KERNEL, FRAMEWORKS, GENERIC, Framework


def any_of(patterns: Iterable[str]) -> str:
    """One pattern for many. A leading `(?i)` is scoped to its own, as Python requires."""
    scoped = (f"(?i:{p[4:]})" if p.startswith("(?i)") else f"(?:{p})" for p in patterns if p)
    return "|".join(scoped)


class Lexicon:
    def __init__(self, host_names: pl.Series, declared: Iterable[str], own: Names) -> None:
        self.own = own
        self._host_names = host_names
        self._declared = set(declared)

    @cached_property
    def frameworks(self) -> list[Framework]:
        names = self._host_names.filter(search(self._host_names, any_of(known.signs for known in FRAMEWORKS)))
        return [known for known in FRAMEWORKS if known.name in self._declared or search(names, known.signs).any()]

    def pattern(self, role: str) -> str:
        """All names for a role: a text field of `Framework`."""
        return any_of((*(getattr(known, role) for known in (GENERIC, *FRAMEWORKS)), *getattr(self.own, role, ())))

    @property
    def collective(self) -> str:
        return any_of((COLLECTIVE_KERNEL, *self.own.collective))

    def fix(self, rule: str, cause: str | None, general: str) -> str:
        """The advice of the first detected framework that has some; a rule-wide hint adds to an empty capture's."""
        for framework in self.frameworks:
            if advice := framework.fixes.get(f"{rule}/{cause}") or framework.fixes.get(rule):
                replaces = rule in ("offload-dominated", "weight-sync", "idle-spin") or cause == "idle-window"
                return f"{framework.name}: {advice}" + ("" if replaces else f" {general}")
        return general

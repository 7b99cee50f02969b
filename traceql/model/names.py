"""Work on names once for each distinct name, however many rows carry it."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property

import polars as pl


class Named:
    """A frame whose categorical `name` column is searched many times."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame

    @cached_property
    def _codes(self) -> pl.Series:
        return self.frame["name"].unique().drop_nulls().shrink_to_fit()  # or it keeps room for every row

    @cached_property
    def names(self) -> pl.Series:
        return self._codes.cast(pl.String)

    def has(self, pattern: str) -> bool:
        return bool(search(self.names, pattern).any())

    def mask(self, pattern: str, *, unless: str | None = None) -> pl.Series | bool:
        """Which rows match; a plain truth value if all or none do."""
        hits = search(self.names, pattern)
        if unless and hits.any():
            hits &= ~search(self.names, unless)
        if not hits.any() or hits.all():
            return bool(hits.any())
        return self.frame.select(
            pl.col("name").to_physical().is_in(pl.lit(self._codes.filter(hits)).to_physical().implode())
        ).to_series()

    def matching(self, pattern: str, *, unless: str | None = None, columns: list[str] | None = None) -> pl.DataFrame:
        rows, mask = self.frame.select(columns) if columns else self.frame, self.mask(pattern, unless=unless)
        if isinstance(mask, bool):
            return rows if mask else rows.clear()
        return rows.filter(mask)


def any_of(patterns: Iterable[str]) -> str:
    """One pattern for many. A leading `(?i)` is scoped to its own, as Python requires."""
    scoped = (f"(?i:{p[4:]})" if p.startswith("(?i)") else f"(?:{p})" for p in patterns if p)
    return "|".join(scoped)


def search(names: pl.Series, pattern: str) -> pl.Series:
    if names.is_empty() or not pattern:
        return pl.repeat(False, len(names), eager=True)
    try:
        return names.str.contains(pattern)
    except pl.exceptions.PolarsError:  # a user's pattern may need look-around, which only Python has
        return pl.Series([bool(re.search(pattern, name)) for name in names])


def per_name(names: pl.Series, derive: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """`derive` of a categorical series. Equal results share their bytes."""
    distinct = names.unique().drop_nulls()
    values = derive(distinct.cast(pl.String))
    if distinct.is_empty():
        return values.clear(len(names))
    codes = distinct.to_physical()
    slots = pl.int_range(max(codes) + 1, dtype=pl.UInt32, eager=True)
    return values[slots.scatter(codes, pl.int_range(len(codes), eager=True))[names.to_physical()]]


def matches(names: pl.Series, pattern: str) -> pl.Series:
    """For each row of a categorical series, whether it matches; a null does not."""
    return per_name(names, lambda distinct: search(distinct, pattern)).fill_null(False)


def renamed(names: pl.Series, function: Callable[[str], str | None]) -> pl.Series:
    """A categorical series, with `function` of each name."""
    return per_name(names, lambda distinct: pl.Series(list(map(function, distinct)), dtype=pl.Categorical))

"""How a column is declared. Nothing here needs Polars, so a reader can start work before importing it."""

from enum import IntEnum
from typing import Literal, NamedTuple

Type = Literal["Int64", "Float64", "String", "Boolean", "List(String)", "List(List(Int64))"]


class Detail(IntEnum):
    """How much of a file a caller needs. Each level includes those below it."""

    TIMING = 0
    COST = 1
    ALL = 2


class Column(NamedTuple):
    """`since` is the release that added it. A `derived` column is computed when asked for; the others are read."""

    dtype: Type
    meaning: str
    since: str = "0.1"
    detail: Detail = Detail.TIMING
    derived: bool = False


Columns = dict[str, Column]


def integer(meaning: str) -> Column:
    return Column("Int64", meaning)


def number(meaning: str) -> Column:
    return Column("Float64", meaning)


def text(meaning: str) -> Column:
    return Column("String", meaning)


def flag(meaning: str) -> Column:
    return Column("Boolean", meaning)


def added_in(release: str, **columns: Column) -> Columns:
    return {name: column._replace(since=release) for name, column in columns.items()}


def needed_for(detail: Detail, column: Column) -> Column:
    return column._replace(detail=detail)


def derived(column: Column) -> Column:
    return column._replace(derived=True)

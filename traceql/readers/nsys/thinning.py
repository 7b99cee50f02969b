"""Leave a huge export's brief bookkeeping calls out as it is read. They can be half of its rows, and decide nothing."""

import re
from collections import Counter

import polars as pl
import sqlalchemy as sa

from traceql.readers.nsys.database import CALL_TABLES, KERNEL_TABLES
from traceql.readers.nsys.tables import Export
from traceql.readers.timing import END, START
from traceql.vocabulary import host

THINNED_FROM_CALLS = 1_000_000
_BRIEF_NS = 20_000
_NEAR_NS = 1_000_000


class Thinning:
    """Is given each batch of calls, from any thread."""

    def __init__(self, export: Export) -> None:
        is_huge = sum(export.last_row(name) or 0 for name in export.names & set(CALL_TABLES)) >= THINNED_FROM_CALLS
        has_kernels = any(export.last_row(name) for name in export.names & set(KERNEL_TABLES))
        self._name_ids = _bookkeeping_ids(export) if is_huge and has_kernels else []
        self._left_out: list[tuple[int, int]] = []

    def __call__(self, calls: pl.DataFrame) -> pl.DataFrame:
        """A call with no near neighbours of its own thread stays, so no thread or step comes to look silent."""
        if not self._name_ids:
            return calls
        tid = pl.col("tid")
        is_amid = (
            (tid == tid.shift(1)) & (tid == tid.shift(-1)) & (START.shift(-1) - START.shift(1)).is_between(0, _NEAR_NS)
        )
        is_needless = pl.col("name_id").is_in(self._name_ids) & (END - START).is_between(0, _BRIEF_NS) & is_amid
        needless = calls.select(is_needless.fill_null(False)).to_series()
        self._left_out += calls.select("pid").filter(needless).group_by("pid").len().rows()
        return calls.filter(~needless)

    @property
    def left_out(self) -> dict[int, int]:
        """How many calls, by pid."""
        return dict(sum((Counter({pid: count}) for pid, count in self._left_out), Counter[int]()))


def _bookkeeping_ids(export: Export) -> list[int]:
    """Recording an event is bookkeeping too, where nothing ever waits for one."""
    value = sa.column("value", sa.String)
    names = export.rows("StringIds", "id", "value", where=value.like("cu%") & (sa.func.length(value) < 64))
    waits = any(re.search(host.AWAITS_EVENT, str(name)) for _, name in names)
    pattern = host.BOOKKEEPING_CALL if waits else f"{host.BOOKKEEPING_CALL}|{host.EVENT_RECORD}"
    return [key for key, name in names if isinstance(key, int) and re.search(pattern, str(name))]

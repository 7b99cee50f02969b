"""Look for a first kernel and stop there, without loading Polars or SQLAlchemy."""

import sqlite3
from collections import deque
from contextlib import closing
from itertools import islice
from pathlib import Path

from traceql.model.errors import TraceError
from traceql.readers.identify import reader_for
from traceql.readers.nsys.database import KERNEL_TABLES, connect, export_tables, is_cut_off
from traceql.readers.source import Source, open_source
from traceql.model.summary import Format


def format_if_has_kernel(path: str) -> Format | None:
    """None if it has no kernel or anything is amiss: then only a full read can say why."""
    if not Path(path).is_file():
        return None
    try:
        with open_source(path) as source:
            kind = reader_for(source)
            if kind == "chrome" and _chrome_has_kernel(source):
                return "chrome"
            if kind == "sqlite" and not source.compressed and _export_has_kernel(Path(path)):
                return "nsys"
    except (TraceError, OSError, sqlite3.Error):
        return None
    return None


def _chrome_has_kernel(source: Source) -> bool:
    from traceql.readers.chrome.events import has_kernel
    from traceql.readers.chrome.layout import Document

    document = Document(source)
    lines = document.lines()
    found = any(map(has_kernel, lines))
    deque(islice(lines, 2), maxlen=0)  # a small file ends here, and then its damage is known
    return found and not document.damage()


def _export_has_kernel(path: Path) -> bool:
    tables = export_tables(path).intersection(KERNEL_TABLES)
    with closing(connect(path)) as connection:
        found = any(connection.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone() for table in tables)
    return found and not is_cut_off(path)

"""Files that appear whole or not at all."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL = re.compile(r"\.traceql-[0-9a-f]{8}\.(.*)", re.DOTALL)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`; it takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".traceql-{os.urandom(4).hex()}.{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(path: Path) -> None:
    """What an earlier write of `path` left behind when it was killed."""
    with suppress(OSError):
        for entry in path.parent.iterdir():
            if (found := PARTIAL.fullmatch(entry.name)) and found[1] == path.name:
                entry.unlink()

"""How a format is declared: `FORMAT` in the `__init__` of a package under `readers`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from traceql.model.frames import Wanted
from traceql.model.metadata import Traits
from traceql.readers.source import Source

if TYPE_CHECKING:
    from traceql.model.recording import Recording


class Format(NamedTuple):
    """Every package is imported to recognise a file, so each imports its libraries only in order to read one."""

    name: str
    traits: Traits
    recognises: Callable[[Source], bool]  # from the file's head and name
    read: Callable[[Source, Wanted], "Recording"]
    is_last_resort: bool = False  # it takes what no other format does
    is_trace: Callable[[Source], bool] = lambda _: True  # whether a directory's listing includes the file
    has_kernel: Callable[[Source], bool] = lambda _: False  # a quick look; false if in doubt

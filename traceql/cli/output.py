"""Standard output whose reader's fate does not change the verdict."""

import io
import sys
from typing import Any

from traceql.model.errors import UsageError


class _Output(io.FileIO):
    _has_failed = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self._has_failed else super().write(data)
        except BrokenPipeError:  # as with `| head`, which has all that it wants
            return len(data)
        except OSError as error:
            self._has_failed = True
            raise UsageError(f"The output cannot be written ({error.strerror}); send it elsewhere.") from None


def prepare_streams() -> None:
    if (original := sys.__stdout__) and original is sys.stdout and not original.isatty():
        original.flush()  # or what a site's start-up code printed would be lost
        raw = _Output(original.fileno(), "w", closefd=False)
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw), original.encoding, line_buffering=True)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")

"""Drive a `Capture` from an unedited script's optimizer."""

import functools
import os
import weakref
from typing import Any

from traceql.capture.gate import Capture


class _Counter:
    """Counts the steps of one optimizer, the first to step, so that a loop with several counts each pass once."""

    def __init__(self) -> None:
        self._pid: int | None = None

    def adopt(self, optimizer: Any) -> None:
        if self._pid != os.getpid():  # only a process that trains gets a capture; torchrun's launcher does not
            self._pid, self._capture = os.getpid(), Capture()
            self._counted: weakref.ref[Any] | None = None
            self._depth = 0
            self._capture.step()
        kind = type(optimizer)
        if not vars(kind).get("_traceql_counted"):
            kind.step, kind._traceql_counted = self._counting(kind.step), True

    def _counting(self, step: Any) -> Any:
        # torch's own step hooks run inside the optimizer's range, which stopping the profiler would leave open.
        @functools.wraps(step)
        def counting_step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            try:
                result = step(optimizer, *args, **kwargs)
            finally:
                self._depth -= 1
            if self._depth == 0:
                if self._counted is None or self._counted() is None:
                    self._counted = weakref.ref(optimizer)
                if self._counted() is optimizer:
                    self._capture.step()
            return result

        return counting_step


def install(optimizer_class: Any) -> None:
    counter, construct = _Counter(), optimizer_class.__init__

    @functools.wraps(construct)
    def constructing(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        construct(optimizer, *args, **kwargs)
        counter.adopt(optimizer)

    optimizer_class.__init__ = constructing

"""Time named blocks."""

import functools
import inspect
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, NamedTuple, Self, TypeVar, cast

from traceql.capture import runtime

Sink = Callable[[str, float, int | None], object]
Function = TypeVar("Function", bound=Callable[..., Any])


class _Running(NamedTuple):
    context: "ProfilingContext"
    step: int | None
    ranges: ExitStack
    started: float


# The state of a use lives here rather than in the context, which threads and tasks can therefore share.
_running: ContextVar[tuple[_Running, ...]] = ContextVar("traceql_running", default=())
_reported_failures: set[tuple[str, str]] = set()


def enclosing_name() -> str | None:
    """The innermost block that is still running here."""
    running = _running.get()
    return running[-1].context.name if running else None


class ProfilingContext:
    """Times a block or a function, marks it in torch.profiler and nsys, and calls `sink(name, seconds, step)`.

    It measures host time unless `sync` is true. `step` is a number, or a function that gives the current one; without
    it a nested block takes its parent's. Sinks run on the main process only, and one that fails is only logged.
    """

    def __init__(
        self,
        name: str,
        step: int | Callable[[], int | None] | None = None,
        sinks: Iterable[Sink] = (),
        *,
        sync: bool = False,
    ) -> None:
        self.name = name
        self.step = step
        self.sinks = list(sinks)
        self.sync = sync

    def __enter__(self) -> Self:
        outer = _running.get()
        step = self.step() if callable(self.step) else self.step
        if self.sync:
            runtime.synchronize()
        step = outer[-1].step if step is None and outer else step
        _running.set((*outer, _Running(self, step, runtime.open_range(self.name), time.perf_counter())))
        return self

    def __exit__(self, *_: object) -> None:
        stack = _running.get()
        own = next((running for running in reversed(stack) if running.context is self), None)
        if own is None:  # entered on another thread, as a generator's body can be
            return
        _running.set(tuple(running for running in stack if running is not own))
        with own.ranges:
            if self.sync:
                runtime.synchronize()
            seconds = time.perf_counter() - own.started
        if self.sinks and runtime.is_main_process():
            for sink in self.sinks:
                self._send(sink, seconds, own.step)

    def _send(self, sink: Sink, seconds: float, step: int | None) -> None:
        try:
            sink(self.name, seconds, step)
        except Exception as error:
            kind = (getattr(sink, "__qualname__", type(sink).__name__), type(error).__name__)
            if kind not in _reported_failures:
                _reported_failures.add(kind)
                runtime.say(logging.WARNING, f"The sink {kind[0]} failed on {self.name} ({error!r}); said only once.")

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def timed_coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        return cast(Function, timed_coroutine if inspect.iscoroutinefunction(function) else timed)


def profiling_context(
    owner: object, name: str, sinks: Iterable[Sink] | None = None, *, sync: bool = False
) -> ProfilingContext:
    """A context named `OwnerClass.name`.

    Its step is the owner's `state.global_step`, `global_step` or `step` at each use, and its sinks default to the
    owner's `profiling_sinks`.
    """

    def current_step() -> int | None:
        places = ((getattr(owner, "state", None), "global_step"), (owner, "global_step"), (owner, "step"))
        return next((step for home, key in places if isinstance(step := getattr(home, key, None), int)), None)

    chosen = getattr(owner, "profiling_sinks", ()) if sinks is None else sinks
    return ProfilingContext(f"{type(owner).__name__}.{name}", current_step, chosen, sync=sync)

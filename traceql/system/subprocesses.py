"""Worker processes that answer one message with another.

They are plain subprocesses: forking is unsafe beside Polars' threads, and `multiprocessing` would run the user's
script again in each worker.
"""

import atexit
import gc
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

_ATTEMPTS = 2
# Loads this very traceql, even if the worker's path has another first.
_BOOT = """
import importlib.machinery, importlib.util, sys
sys.path.append(sys.argv[1])
spec = importlib.machinery.PathFinder.find_spec("traceql", sys.argv[1:2])
spec.loader.exec_module(sys.modules.setdefault("traceql", importlib.util.module_from_spec(spec)))
from traceql.system.subprocesses import serve
serve(getattr(importlib.import_module(sys.argv[2]), sys.argv[3]))
"""
Handler = Callable[[bytes], bytes | None]


class Pool:
    """Runs `handler` in `count` processes. A worker that dies is replaced, and its message tried once more."""

    def __init__(
        self, handler: Handler, count: int, *, on_death: Handler, env: Mapping[str, str] | None = None
    ) -> None:
        # -P: never import from the working directory, where the traces lie.
        location = (str(Path(__file__).parents[2]), handler.__module__, handler.__name__)
        self._command = [sys.executable, "-P", "-c", _BOOT, *location]
        self._env = {**os.environ, **(env or {})}
        self._on_death = on_death
        self._threads = ThreadPoolExecutor(count)
        self._workers: dict[int, subprocess.Popen[bytes]] = {}
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
            for worker in self._workers.values():
                worker.terminate()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers.values():
            _reap(worker)

    def map(self, messages: Iterable[bytes], ahead: int) -> Iterator[bytes | None]:
        """The answers in order, with at most `ahead` of them under way."""
        waiting: deque[Future[bytes | None]] = deque()
        for message in messages:
            waiting.append(self._threads.submit(self._ask, message))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

    def _ask(self, message: bytes) -> bytes | None:
        for _ in range(_ATTEMPTS):
            try:
                worker = self._own_worker()
                assert worker.stdin and worker.stdout
                _send(worker.stdin, message)
                return _receive(worker.stdout)
            except (OSError, EOFError):
                with self._lock:
                    dead = self._workers.pop(threading.get_ident(), None)
                if dead:
                    _reap(dead)
        return None if self._closed else self._on_death(message)

    def _own_worker(self) -> "subprocess.Popen[bytes]":
        with self._lock:
            if self._closed:
                raise EOFError
            if (thread := threading.get_ident()) not in self._workers:
                self._workers[thread] = subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=self._env,
                )
            return self._workers[thread]


def _reap(worker: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), worker:
        try:
            worker.wait(0.5)
        except subprocess.TimeoutExpired:
            worker.kill()


def _send(pipe: IO[bytes], message: bytes | None) -> None:
    pipe.write((-1 if message is None else len(message)).to_bytes(8, signed=True))
    pipe.write(message or b"")
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes | None:
    prefix = pipe.read(8)
    length = int.from_bytes(prefix, signed=True)
    message = pipe.read(max(length, 0))
    if len(prefix) < 8 or len(message) < length:
        raise EOFError
    return None if length < 0 else message


def serve(handler: Handler) -> None:
    """The main loop of a worker."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinds, so temporary files go
    gc.set_threshold(1_000_000)
    atexit.register(os._exit, 0)  # the parent waits, and taking every module apart takes a tenth of a second
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library's stray print must not land among the answers
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):  # a pipe that holds a whole message saves most context switches
            for pipe in (sys.stdin.buffer, answers):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)
    with suppress(EOFError):
        while (message := _receive(sys.stdin.buffer)) is not None:
            _send(answers, handler(message))

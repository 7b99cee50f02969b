"""Run a function over many tasks in worker processes.

The pool is loky's. Forking is unsafe beside Polars' threads, and `multiprocessing`'s other ways to start a worker run
the user's script again in each. A process that has one thread still, as a command has before it loads Polars, does
fork: that saves starting an interpreter for each worker.
"""

import gc
import os
import signal
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TypeVar

from traceql.system import tuning
from traceql.system.cores import allowed_cores
from traceql.system.environment import environment

Task = TypeVar("Task")
Answer = TypeVar("Answer")
_ORPHAN_CHECK_SECONDS = 0.5
_FOR_NEW_INTERPRETERS = {
    "PYTHONSAFEPATH": "1",  # never import from the working directory, where the traces lie
    "PYTHONWARNINGS": "ignore",  # loky would report the locks that it clears up after a killed parent
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",  # a worker that grows has met a larger file, and is not to be replaced
}


def map_in_workers(
    function: Callable[[Task], Answer],
    tasks: Iterable[Task],
    *,
    workers: int,
    ahead: int,
    on_death: Callable[[Task], Answer],
    variables: Mapping[str, str] = {},
) -> Generator[tuple[Task, Answer], None, None]:
    """Each task with its answer, in order, with at most `ahead` tasks under way.

    A worker that dies breaks its whole pool, and which task killed it is unknown. So the oldest task then runs alone,
    and gets the answer of `on_death` if that worker dies too. The others go on in a new pool.
    """
    tasks, unanswered = iter(tasks), deque[Task]()
    while True:
        try:
            with _pool(workers, variables) as pool:
                futures = deque(pool.submit(function, task) for task in unanswered)
                while True:
                    for task in islice(tasks, max(ahead - len(futures), 0)):
                        unanswered.append(task)
                        futures.append(pool.submit(function, task))
                    if not futures:
                        return
                    answer = futures.popleft().result()
                    yield unanswered.popleft(), answer
        except BrokenExecutor:
            suspect = unanswered.popleft()
        try:
            with _pool(1, variables) as pool:
                answer = pool.submit(function, suspect).result()
        except BrokenExecutor:
            answer = on_death(suspect)
        yield suspect, answer


@contextmanager
def _pool(workers: int, variables: Mapping[str, str]) -> Iterator[Executor]:
    """Workers that are killed when the block ends. Their temporary files go with them."""
    import multiprocessing

    with environment(_FOR_NEW_INTERPRETERS):
        import loky  # a single small file does without

    with tempfile.TemporaryDirectory(prefix="traceql-", ignore_cleanup_errors=True) as scratch:
        variables = {**_FOR_NEW_INTERPRETERS, **variables, "TMPDIR": scratch}
        try:
            with environment(_FOR_NEW_INTERPRETERS):
                start = {"context": multiprocessing.get_context("fork")} if _has_one_thread() else {"env": variables}
                pool = loky.ProcessPoolExecutor(
                    workers, initializer=_prepare, initargs=(os.getpid(), workers, variables), **start
                )
                pool.submit(int)  # starts the processes
        except (OSError, NotImplementedError, AssertionError):  # no /dev/shm, or a daemon, which may have no children
            with ThreadPoolExecutor(1) as here:
                yield here
            return
        try:
            yield pool
        finally:
            pool.shutdown(kill_workers=True)


def _has_one_thread() -> bool:
    """Only Linux tells, and only it counts the threads of native libraries."""
    return len(list(Path("/proc/self/task").glob("*"))) == 1


def _prepare(parent: int, workers: int, variables: Mapping[str, str]) -> None:
    """What a worker does before its first task."""
    import multiprocessing

    os.environ.update(variables)
    tuning.own_process()
    if workers == allowed_cores():  # a pool's processes are numbered in turn, so each gets a core of its own
        tuning.keep_to_core(int(multiprocessing.current_process().name.replace(":", "-").rpartition("-")[2]))
    tempfile.tempdir = variables["TMPDIR"]
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    gc.set_threshold(1_000_000)
    for stream in (1, 2):  # a library's stray print must not land in the parent's output
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    threading.Thread(target=_exit_when_orphaned, args=(parent,), daemon=True).start()


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent or os.name != "posix":
        time.sleep(_ORPHAN_CHECK_SECONDS)
    os._exit(1)

"""Fit a process that is traceql's alone to the size of its work: a command, or a worker.

None of it changes a result.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_POLARS_ALLOCATOR = "_RJEM_MALLOC_CONF"  # read as Polars is imported
_RETURN_MEMORY_SOON, _KEEP_MEMORY = "dirty_decay_ms:200,muzzy_decay_ms:0", "dirty_decay_ms:10000,muzzy_decay_ms:0"
_LARGEST_REUSED_BLOCK = 30 << 20  # just under the most that glibc's threshold rises to
_M_ARENA_MAX = -8  # from glibc's malloc.h
_THREADS = Path("/proc/self/task")
_CURRENT_CORE = 36  # its place in /proc/self/stat, after the program's name
_is_own_process = False


def own_process() -> None:
    """Allow the tuning. In a user's program or a server, the threads and the allocator are not traceql's to set."""
    global _is_own_process
    _is_own_process = True
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's threads are slow to start, and have no work here
    os.environ.setdefault(_POLARS_ALLOCATOR, _RETURN_MEMORY_SOON)  # for a low peak, until the work is known to be small


def keep_freed_memory() -> None:
    """Reuse freed memory rather than fault it in anew. That saves a tenth of the time, and adds a third to the peak."""
    if _is_own_process:
        reuse_freed_blocks(_LARGEST_REUSED_BLOCK)
        if os.environ[_POLARS_ALLOCATOR] == _RETURN_MEMORY_SOON:
            os.environ[_POLARS_ALLOCATOR] = _KEEP_MEMORY


def share_freed_memory() -> None:
    """Have all threads draw on one pool of glibc's, or each keeps what it freed. That lowers a large file's peak."""
    if _is_own_process and sys.platform == "linux":
        import ctypes

        with suppress(AttributeError):  # another C library
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


@cache
def reuse_freed_blocks(up_to_bytes: int) -> None:
    """glibc keeps free memory up to twice the largest block freed so far, so free one."""
    bytes(up_to_bytes)


def keep_to_core(number: int) -> None:
    """Confine this process to one of its cores, counting round. `on_one_core` gives the reason."""
    if hasattr(os, "sched_setaffinity"):
        allowed = sorted(os.sched_getaffinity(0))
        _move_threads({allowed[number % len(allowed)]})


@contextmanager
def on_one_core() -> Iterator[None]:
    """Keep every thread on the core that the process is on.

    Polars hands each query to another thread and waits for it. For a small query, waking a second core takes longer
    than the work, most of all in a virtual machine.
    """
    if not (_is_own_process and hasattr(os, "sched_setaffinity") and _THREADS.is_dir()):
        yield
        return
    allowed = os.sched_getaffinity(0)
    _move_threads({int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_CURRENT_CORE])})
    try:
        yield
    finally:
        _move_threads(allowed)


def _move_threads(cores: set[int]) -> None:
    for thread in _THREADS.glob("*"):
        with suppress(OSError):  # it has ended, or a sandbox forbids this
            os.sched_setaffinity(int(thread.name), cores)

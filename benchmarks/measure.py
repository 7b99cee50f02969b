"""Time and memory of one whole process."""

import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

_SAMPLE_SECONDS = 0.05


class Cost(NamedTuple):
    seconds: float
    tree_mb: float  # the peak of the process and its children together
    parent_mb: float


def _high_water_mark(process: psutil.Process) -> int:
    """The kernel's own peak where there is one, since sampling can miss a spike."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return 0


def run_once(command: list[str], *, sample_memory: bool) -> Cost:
    tree = parent = 0
    with tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        process = psutil.Popen(command, stdout=output, stderr=output)
        while sample_memory and process.poll() is None:
            with suppress(psutil.Error):
                parent = max(parent, process.memory_info().rss, _high_water_mark(process))
                family = (process, *process.children(recursive=True))
                tree = max(tree, parent, sum(member.memory_info().rss for member in family))
            time.sleep(_SAMPLE_SECONDS)
        process.communicate()
        seconds = time.perf_counter() - began
        if process.returncode:
            output.seek(0)
            raise subprocess.SubprocessError(f"{command} failed: {output.read()[-800:].decode(errors='replace')}")
    return Cost(seconds, tree / 1e6, parent / 1e6)


def summarise(timed: list[Cost], sampled: Cost) -> Cost:
    return sampled._replace(seconds=median(cost.seconds for cost in timed or [sampled]))

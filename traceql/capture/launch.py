"""Run a command so that it records itself."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from traceql.capture.options import Options, resolve, variable
from traceql.model.errors import UsageError
from traceql.readers.nsys.program import GET_NSYS, export, find_nsys

DEFAULT_STEPS = "5-15"
_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def record(command: list[str], arguments: Mapping[str, object]) -> tuple[int, list[Path]]:
    """The command's exit status as a shell reports it, and the traces that it wrote."""
    given = {name: value for name, value in arguments.items() if value is not None}
    if "steps" not in given and not os.environ.get(variable("steps")):
        given["steps"] = DEFAULT_STEPS
    options = resolve(given)
    if not options.steps:
        raise UsageError("--steps is empty; give a window such as 5-15.")
    if shutil.which(command[0]) is None:
        raise UsageError(
            f"Cannot run {command[0]!r}: no such program; write it as in `traceql record -- python train.py`."
        )
    startup = str(Path(__file__).parent / "startup")
    environment = os.environ | {variable(name): str(value) for name, value in (given | {"out": options.out}).items()}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (startup, os.environ.get("PYTHONPATH"))))
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        earlier = set(options.out.iterdir())
        status = _run(_under_nsys(command, options) if options.backend == "nsys" else command, environment)
    except OSError as error:
        raise UsageError(f"Cannot record ({error}); check the command and the output directory.") from None
    new = sorted(set(options.out.iterdir()) - earlier)
    traces = [path for path in new if path.name.endswith(".trace.json.gz") and not path.name.startswith(".")]
    for report in (path for path in new if path.suffix == ".nsys-rep"):
        export(report, report.with_suffix(".sqlite"))
        traces.append(report.with_suffix(".sqlite"))
    return status, traces


def _under_nsys(command: list[str], options: Options) -> list[str]:
    if (nsys := find_nsys()) is None:
        raise UsageError(f"--backend nsys needs nsys; {GET_NSYS}.")
    output = options.out / f"nsys.{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.nsys-rep"
    flags = [
        "--trace=cuda,nvtx",
        "--cuda-graph-trace=node",  # else graph replays leave no kernel rows
        "--trace-fork-before-exec=true",  # else forked workers are not traced
        "--sample=none",
        "--cpuctxsw=none",
        "--kill=none",  # else nsys ends the program when the window closes
        f"--output={str(output).replace('%', '%%')}",
    ]
    if shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists():  # without a GPU nothing can open the range
        end = f"repeat:{len(options.steps)}" if options.steps[1:] else "stop"
        flags += ["--capture-range=cudaProfilerApi", f"--capture-range-end={end}"]
    return [nsys, "profile", *flags, *command]


def _run(command: list[str], environment: Mapping[str, str]) -> int:
    with subprocess.Popen(command, env=environment) as child:

        def forward(number: int, _: object) -> None:
            # The terminal sends its own signals to the child as well, and a second Ctrl-C would spoil the saving.
            if number not in (signal.SIGINT, signal.SIGQUIT) or not _in_foreground():
                child.send_signal(number)

        numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
        previous = {number: signal.signal(number, forward) for number in numbers}
        try:
            status = child.wait()
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
    return 128 - status if status < 0 else status


def _in_foreground() -> bool:
    for descriptor in range(3):
        with suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False

"""Can this machine record? Torch is probed in a child process, since a broken CUDA set-up can crash or hang."""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

from traceql.capture.gate import Capture
from traceql.readers.nsys.program import GET_NSYS, find_nsys

_TIMEOUT_SECONDS = 180


class Check(NamedTuple):
    name: str
    level: Literal["ok", "warning", "error"]
    found: str
    fix: str = ""


def probe(directory: str) -> None:
    """Runs in the child: print what torch sees, after recording one kernel if it sees a GPU."""
    import torch

    gpus = (
        [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        if torch.cuda.is_available()
        else []
    )
    if gpus:
        values = torch.ones(1024, device="cuda")
        with Capture("0-1", directory, backend="torch", ranks="all") as capture:
            capture.step(0)
            values.add_(1)
    print(
        json.dumps({"version": torch.__version__, "cuda": torch.version.cuda, "hip": torch.version.hip, "gpus": gpus})
    )


def _output(*command: str) -> tuple[bool, str]:
    """Whether it succeeded, and its output, or else the last line of its complaint."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, type(error).__name__
    if done.returncode:
        return False, (done.stderr or done.stdout).strip().rpartition("\n")[2] or f"exit status {done.returncode}"
    return True, done.stdout.strip()


def checks(directory: Path) -> Iterator[Check]:
    """A test capture, if one could be made, is left in `directory`."""
    worked, said = _output(
        sys.executable, "-P", "-c", f"import sys, {__name__} as d; d.probe(sys.argv[1])", str(directory)
    )
    torch: dict[str, Any] = json.loads(said.rpartition("\n")[2]) if worked else {}
    if worked:
        build = f"CUDA {torch['cuda']}" if torch["cuda"] else f"ROCm {torch['hip']}" if torch["hip"] else "CPU only"
        yield Check("torch", "ok", f"{torch['version']} ({build})")
    elif "No module named 'torch'" in said:
        yield Check("torch", "warning", "not installed", "To record, install traceql with its `torch` extra.")
    else:
        yield Check("torch", "error", f"the probe failed: {said}", "Install a torch build that matches the driver.")
    yield (driver := _driver(torch.get("cuda")))
    if torch.get("gpus"):
        yield Check("GPU", "ok", f"{len(torch['gpus'])} x {', '.join(dict.fromkeys(torch['gpus']))}")
    else:
        fix = (
            "Install a GPU build of torch, and check CUDA_VISIBLE_DEVICES."
            if driver.level == "ok"
            else "Record on a machine with a GPU."
        )
        yield Check("GPU", "warning", "none visible to torch, so no test capture", f"{fix} Reading traces needs none.")
    yield _cupti(bool(torch.get("cuda")))
    nsys = find_nsys()
    worked, said = _output(nsys, "--version") if nsys else (False, "not found")
    fix = "" if worked else f"To record with nsys or open .nsys-rep files, {GET_NSYS}."
    yield Check("nsys", "ok" if worked else "warning", said.rpartition("version ")[2], fix)


def _driver(toolkit: str | None) -> Check:
    worked, said = _output("nvidia-smi") if shutil.which("nvidia-smi") else (False, "nvidia-smi not found")
    versions = re.search(r"(?s)(?:Driver|KMD) Version\s*: ([\d.]+).*?CUDA (?:UMD )?Version\s*: (\d+)\.(\d+)", said)
    if not worked or not versions:
        return Check(
            "driver",
            "warning",
            said.partition("\n")[0],
            "For an NVIDIA GPU, install its driver; in a container, pass --gpus all.",
        )
    found = f"{versions[1]} (up to CUDA {versions[2]}.{versions[3]})"
    if toolkit and int(toolkit.partition(".")[0]) > int(versions[2]):
        return Check(
            "driver", "error", found, f"torch needs CUDA {toolkit}: upgrade the driver, or install an older build."
        )
    return Check("driver", "ok", found)


def _cupti(is_needed: bool) -> Check:
    for package in ("nvidia-cuda-cupti", "nvidia-cuda-cupti-cu13", "nvidia-cuda-cupti-cu12", "nvidia-cuda-cupti-cu11"):
        try:
            return Check("CUPTI", "ok", metadata.version(package))
        except metadata.PackageNotFoundError:
            continue
    if is_needed:
        return Check(
            "CUPTI", "warning", "no package; the system's may serve", "If the test capture fails, reinstall torch."
        )
    return Check("CUPTI", "warning", "not installed", "It comes with a CUDA build of torch.")

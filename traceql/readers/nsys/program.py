"""Run the nsys program."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from traceql.model.errors import TraceError
from traceql.model.wording import shorten
from traceql.readers.limits import NSYS_EXPORT_SECONDS
from traceql.system.directories import cache_directory

GET_NSYS = "install Nsight Systems (developer.nvidia.com/nsight-systems) and put nsys on PATH or in TRACEQL_NSYS"


def find_nsys() -> str | None:
    return shutil.which(os.environ.get("TRACEQL_NSYS") or "nsys")


@contextmanager
def exported(report: Path) -> Iterator[Path]:
    """A temporary export. It holds the job's environment, so only the frames read from it are ever kept."""
    try:
        cache_directory().mkdir(parents=True, exist_ok=True, mode=0o700)
        scratch = tempfile.TemporaryDirectory(prefix=".export-traceql-", dir=cache_directory())
    except OSError:
        scratch = tempfile.TemporaryDirectory(prefix="traceql-")
    with scratch as directory:
        if report.suffix not in (".nsys-rep", ".qdrep"):  # nsys goes by the suffix
            link = Path(directory, "report.nsys-rep")
            link.symlink_to(report)
            report = link
        database = Path(directory, "export.sqlite")
        export(report, database)
        yield database


def export(report: Path, database: Path) -> None:
    nsys = find_nsys()
    if nsys is None:
        raise TraceError(
            f"Only nsys can open an .nsys-rep or .qdrep report; {GET_NSYS}, or run "
            "`nsys export --type sqlite FILE` where it was recorded and pass the .sqlite."
        )
    seconds = _timeout()
    command = [nsys, "export", "--type", "sqlite", "--force-overwrite", "true", "--output", str(database.absolute())]
    with subprocess.Popen(
        [*command, str(report.absolute())],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        try:
            said = process.communicate(timeout=seconds)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            raise TraceError(
                f"`nsys export` did not finish in {seconds:g} s; raise TRACEQL_NSYS_TIMEOUT, or export it by hand."
            ) from None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
    if process.returncode or not database.is_file():
        raise TraceError(_why_not(said))


def _timeout() -> float:
    value = os.environ.get("TRACEQL_NSYS_TIMEOUT", str(NSYS_EXPORT_SECONDS))
    if not re.fullmatch(r"\d+(\.\d+)?", value):
        raise TraceError("TRACEQL_NSYS_TIMEOUT is not a number; set it to the seconds that `nsys export` may take.")
    return float(value)


def _why_not(said: str) -> str:
    if re.search(r"(?i)newer|update|upgrade|later version|version.*(not supported|mismatch)", said):
        return (
            "It was recorded by a newer nsys than the one installed; upgrade nsys, or export it where it was recorded."
        )
    lines = [line.strip() for line in said.splitlines() if line.strip()]
    reason = next((line for line in lines if re.search("(?i)error|invalid|fail", line)), lines[-1] if lines else "")
    return (
        f"nsys cannot export it ({shorten(reason.rstrip('.'), 160) or 'no reason given'}), so it is damaged or from a "
        "newer nsys; copy it again, or export it where it was recorded."
    )

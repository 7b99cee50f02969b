"""`python -m benchmarks [torch] [nsys] [shapes] [scale] [startup] [ranks] [agreement]` prints Markdown tables.

Every figure is a whole process with traceql's cache empty, and the input in the page cache. Peers get copies.
"""

import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import traceql
from benchmarks import inputs
from benchmarks.measure import Cost, run_once, summarise
from traceql.analysis import intervals
from traceql.analysis.intervals import END, START
from traceql.capture import Capture
from traceql.readers.nsys.program import find_nsys

ROOT = Path(__file__).parents[1]
CORPUS = Path(os.environ.get("TRACEQL_CORPUS") or ROOT.parent / "shared" / "corpus")
WORK = ROOT / ".tools" / "bench"
CACHE = WORK / "cache"
TRACEQL = str(Path(sys.executable).with_name("traceql"))
HTA = (
    "import sys; from hta.trace_analysis import TraceAnalysis; "
    "print(TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False).to_json(orient='records'))"
)


def made(name: str, make: Callable[[Path], None]) -> Path:
    if not (path := WORK / name).exists():
        with tempfile.TemporaryDirectory(dir=WORK) as scratch:
            make(Path(scratch, name))
            Path(scratch, name).rename(path)
    return path


def torch_trace(times: int) -> Path:
    source = CORPUS / "torch/recsys-ns-timestamps.json.gz"
    return made(f"torch-{times}.json", lambda path: inputs.repeat_chrome(source, path, times))


def nsys_export(times: int) -> Path:
    source = CORPUS / "nsys/triton-16k-kernels.sqlite"
    return made(f"nsys-{times}.sqlite", lambda path: inputs.repeat_export(source, path, times))


def hta_python() -> str:
    if not (python := ROOT / ".tools/hta/bin/python").exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "HolisticTraceAnalysis==0.5.*"], check=True)
    return str(python)


def row(label: str, *command: object, runs: int = 3, cold: bool = True) -> Cost:
    """The median time of `runs` runs; memory comes from one more, since sampling it costs time."""

    def once(sample_memory: bool) -> Cost:
        if cold:
            shutil.rmtree(CACHE, ignore_errors=True)
        return run_once([str(part) for part in command], sample_memory=sample_memory)

    sampled = once(True)
    cost = summarise([once(False) for _ in range(runs)], sampled)
    print(f"| {label} | {cost.seconds:.2f} | {cost.tree_mb:,.0f} | {cost.parent_mb:,.0f} |", flush=True)
    return cost


def described(path: Path) -> str:
    return f"{path.name} ({path.stat().st_size / 1e6:,.0f} MB)"


def hta_row(label: str, files: list[Path], runs: int = 1) -> None:
    with tempfile.TemporaryDirectory(dir=WORK) as copies:
        for file in files:
            shutil.copy(file, copies)
        row(f"Holistic Trace Analysis, {label}", hta_python(), "-c", HTA, copies, runs=runs)


def torch() -> None:
    path = torch_trace(13)
    # A virtual machine is slower after a pause, which would count against whichever ran first, so they take turns.
    for _ in range(3):
        row("`json.load`", sys.executable, "-c", "import json, sys; json.load(open(sys.argv[1]))", path, runs=2)
        row(f"inspect {described(path)}", TRACEQL, "inspect", path)
    row("the same, a second time", TRACEQL, "inspect", path, cold=False, runs=5)
    row("`steps`, from the cached frames", TRACEQL, "steps", path, cold=False)
    hta_row("the same file", [path])


def nsys() -> None:
    path = nsys_export(61)
    row(f"inspect {described(path)}", TRACEQL, "inspect", path, runs=5)
    row("the same, a second time", TRACEQL, "inspect", path, cold=False, runs=5)
    row("`check --quick`", TRACEQL, "check", "--quick", path, runs=5)
    with tempfile.TemporaryDirectory(dir=WORK) as copies:
        reports = "cuda_gpu_kern_sum,cuda_api_sum,cuda_kern_exec_sum"
        row("`nsys stats`", find_nsys(), "stats", "-r", reports, shutil.copy(path, copies), runs=1)


def shapes() -> None:
    stacks = CORPUS / "torch/vllm-b200-eager.json.gz"
    for path in (
        torch_trace(13),
        made("idle-steps.json", lambda path: inputs.idle_steps(path, 100_000)),
        made("python-stacks.json", lambda path: inputs.repeat_chrome(stacks, path, 36)),
    ):
        events = path.read_bytes().count(b'"ph"')
        row(f"inspect {described(path)}, {events:,} events", TRACEQL, "inspect", path)


def scale() -> None:
    for path in (torch_trace(13), torch_trace(130), nsys_export(61), nsys_export(610)):
        row(f"inspect {described(path)}", TRACEQL, "inspect", path, runs=2)
    row("`check --quick` on the last", TRACEQL, "check", "--quick", nsys_export(610))


def startup() -> None:
    row("`traceql --help`", TRACEQL, "--help", runs=11)
    row('`python -c "import typer"`', sys.executable, "-c", "import typer", runs=11)
    for label, capture in (("switched off", Capture("")), ("before its window", Capture("99-100", backend="nsys"))):
        seconds = min(timeit.repeat("capture.step(3)", globals={"capture": capture}, number=10**6, repeat=3))
        print(f"| a million `Capture.step` calls, {label} | {seconds:.2f} | | |")


def ranks() -> None:
    source = CORPUS / "torch/ddp-nccl.json.gz"
    for count in (8, 64, 256):
        directory = made(f"job-{count}", lambda path, count=count: inputs.job(source, path, count))
        row(f"inspect, {count} ranks", TRACEQL, "inspect", directory, runs=3 if count == 8 else 1)
    hta_row("8 ranks", sorted((WORK / "job-8").iterdir()))
    large = made("job-8-large", lambda path: inputs.job(torch_trace(13), path, 8))
    row("inspect, 8 ranks of 202 MB", TRACEQL, "inspect", large, runs=1)
    hta_row("8 ranks of 202 MB", sorted(large.iterdir()), runs=0)


def agreement() -> None:
    """Not a timing: compute time in microseconds, by traceql and by Holistic Trace Analysis."""
    print("\n| Trace | traceql | HTA | traceql on HTA's terms |\n|---|---|---|---|")
    for path in sorted((CORPUS / "torch").rglob("*.json.gz")):
        trace = traceql.load(path)
        if trace.kernels.is_empty():
            continue
        with tempfile.TemporaryDirectory(dir=WORK) as copies:
            shutil.copy(path, copies)
            peer = subprocess.run([hta_python(), "-c", HTA, copies], capture_output=True, text=True)
        answer = None if peer.returncode else json.loads(peer.stdout.splitlines()[-1])[0]
        theirs = f"{answer['compute_time(us)']:,.0f}" if answer else "fails"
        steps = traceql.inspect(trace).traces[0].steps
        numbered = steps.count > 1 and steps.marker == "ProfilerStep#N"
        kept = f"step < {steps.count - 1}" if numbered else "true"  # HTA drops the last step
        kernels = traceql.query(trace, f"select * from kernels where {kept} and not name like 'nccl%'")
        offset = (trace.origin_ns or 0) % 1000  # HTA shrinks each event to whole microseconds
        kernels = kernels.select((START + offset + 999) // 1000 * 1000, (END + offset) // 1000 * 1000)
        ours, alike = steps.breakdown_ns["compute"], intervals.length(intervals.union(kernels))
        print(f"| {path.name} | {ours / 1000:,.0f} | {theirs} | {alike / 1000:,.0f} |", flush=True)


if __name__ == "__main__":
    groups = {group.__name__: group for group in (torch, nsys, shapes, scale, startup, ranks, agreement)}
    if not CORPUS.is_dir() or not set(sys.argv[1:]) <= set(groups):
        sys.exit(f"{__doc__}\nThe inputs come from the corpus at {CORPUS}; set TRACEQL_CORPUS if it is elsewhere.")
    WORK.mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(ROOT / "traceql", quiet=1)  # as pip does for an installed package and for the peers
    os.environ["TRACEQL_CACHE_DIR"] = str(CACHE)
    print("| Command | Seconds | Peak MB, all processes | Peak MB, parent |\n|---|---|---|---|")
    for name in sys.argv[1:] or groups:
        groups[name]()

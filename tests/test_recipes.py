"""Record real workloads and assert the verdict: `make recipes`.

Without a GPU each test checks what a CPU can show, and is then reported as skipped.
"""

import sys

import pytest
import torch

import traceql
from tests.conftest import ROOT, finding, spawn

GPU = torch.cuda.is_available()
WORKLOADS = [sys.executable, ROOT / "fixtures" / "recipes" / "workloads.py"]


def recorded(workload, nsys=None, *flags):
    profile = [nsys, "profile", "--trace=cuda,nvtx", "--sample=none", "-o", workload, *flags] if nsys else []
    trigger = ["--capture-range=cudaProfilerApi"] if GPU else ["--capture-range=nvtx", "--nvtx-capture=traceql_window"]
    window = [*trigger, "--kill=none", "--capture-range-end=stop"] if nsys else []
    outcome = spawn(*profile, *window, *WORKLOADS, workload, workload)
    assert outcome.code == 0, outcome.err
    return traceql.inspect(f"{workload}.nsys-rep" if nsys else workload)


def the_rest_needs_a_gpu():
    if not GPU:
        pytest.skip("the CPU part passed; the verdict needs a GPU")


def problems(result):
    return [finding.rule for finding in result.findings if finding.severity != "note"]


@pytest.fixture(params=["torch", "nsys"])
def profiler(request):
    return request.getfixturevalue("nsys") if request.param == "nsys" else None


def test_a_server_gated_on_work_holds_exactly_iterations_5_to_14(profiler):
    result = recorded("server-gated-on-work", profiler)
    forwards = traceql.query(result, "select name from ranges where name like 'forward%' order by start_ns")
    assert result.steps["name"].to_list() == [f"ProfilerStep#{number}" for number in range(5, 15)]
    assert forwards["name"].to_list() == [f"forward {number}" for number in range(5, 15)]
    assert not result.steps["idle"].any()
    assert not GPU or problems(result) == []


def test_a_server_gated_on_passes_is_flagged(profiler):
    result = recorded("server-gated-on-passes", profiler)
    assert traceql.query(result, "select * from ranges where name like 'forward%'").is_empty()
    # Without operator records or CUDA calls, nothing shows that the passes were idle.
    assert finding(result, "empty-capture").cause == ("cpu-only" if profiler and not GPU else "idle-window")


def test_healthy_training():
    result = recorded("training")
    assert result.steps["idle"].to_list() == [False] * 5
    the_rest_needs_a_gpu()
    assert problems(result) == []


def test_offload_against_resident():
    offload, resident = recorded("offload"), recorded("resident")
    assert (offload.steps["offload_ns"].min() > 0, resident.steps["offload_ns"].max()) == (True, 0)
    the_rest_needs_a_gpu()
    assert (finding(offload, "offload-dominated").cause, problems(resident)) == ("sleep-wake", [])
    assert traceql.compare("offload", "resident").verdict == "faster"


@pytest.mark.skipif(not GPU, reason="CUDA graphs need a GPU")
@pytest.mark.parametrize(("mode", "causes"), [("graph", ["graphs-only"]), ("node", [])])
def test_cuda_graphs(mode, causes, nsys):
    result = recorded("graphs", nsys, f"--cuda-graph-trace={mode}")
    assert [finding.cause for finding in result.findings if finding.rule == "empty-capture"] == causes


@pytest.mark.skipif(not GPU, reason="before-and-after pairs need a GPU")
@pytest.mark.parametrize(
    ("change", "rule"),
    [("workers", "data-loader"), ("graphs", "host-bound"), ("bf16", "fp32-matmul"), ("attention", "unfused-attention")],
)
def test_a_predicted_gain_is_there(change, rule):
    predicted = finding(recorded(f"{change}-before"), rule).predicted_speedup
    recorded(f"{change}-after")
    measured = traceql.compare(f"{change}-before", f"{change}-after").speedup
    print(f"{change}: predicted {predicted:.2f}x, measured {measured:.2f}x")
    assert measured >= 0.7 * predicted > 0.7  # the kernel notes assume little, so more may be gained

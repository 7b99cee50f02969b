"""The numbers that the plots draw."""

import pytest

import traceql
from fixtures.scenario import MS, Scenario
from tests.conftest import CORPUS, SYNTHETIC, needs_corpus
from traceql import plots

HEALTHY, OFFLOAD = SYNTHETIC / "healthy.json.gz", SYNTHETIC / "rl-offload.json.gz"


def drawn(figure, axis="y"):
    return {series.name: list(series[axis]) for series in figure.data}


def test_breakdown_and_step_time():
    assert drawn(plots.breakdown(HEALTHY))["compute"] == [9790 / 1000] * 6
    assert [sum(step) for step in zip(*drawn(plots.breakdown(OFFLOAD)).values(), strict=True)] == pytest.approx(
        [18.853] * 4
    )
    assert drawn(plots.step_time(HEALTHY)) == {"working": [10] * 6}


def test_kernels_copies_and_memory():
    top = plots.top_kernels(HEALTHY)
    assert dict(zip(top.layout.yaxis.ticktext, top.data[0].x, strict=True)) == {
        "gemm_kernel": 29.97,
        "elementwise_kernel": 28.77,
    }
    assert list(plots.copy_bandwidth(HEALTHY).data[0].y) == pytest.approx([1e6 / 195e3])
    assert max(drawn(plots.memory(OFFLOAD))["GPU 0 allocated"]) == 69_000


def test_timeline_and_utilization_agree_with_busy_time():
    assert sum(drawn(plots.timeline(HEALTHY), "x")["compute"]) == pytest.approx(58.74)
    busy = drawn(plots.utilization(HEALTHY))["GPU 0"]
    assert sum(busy) / len(busy) == pytest.approx(99.85, abs=0.01)


def test_comparison():
    figure = plots.comparison(traceql.compare(OFFLOAD, SYNTHETIC / "rl-resident.json.gz"))
    assert [sum(side) for side in zip(*drawn(figure, "x").values(), strict=True)] == pytest.approx([18.853, 3.316])


def test_step_time_by_batch_size(tmp_path):
    run = Scenario()
    for size in (4, 4, 8, 8):
        with run.range(f"step[DECODE bs={size}]"):
            run.kernel(size * MS)
    figure = plots.batches(run.write(tmp_path / "a.json"))
    assert (drawn(figure, "x"), drawn(figure)) == ({"decode": [4, 8]}, {"decode": [4, 8]})


@needs_corpus
def test_the_roofline_and_memory_by_holder():
    trace = traceql.load(CORPUS / "torch/qwen-h100.json.gz")
    roofline = drawn(plots.roofline(trace))
    assert (
        max(roofline["operators"]) == trace.table("operators")["tflops_per_s"].max() < max(roofline["fp16, bf16 peak"])
    )
    holders = drawn(plots.memory_by_holder(trace))
    reserved = holders.pop("reserved")
    assert max(map(sum, zip(*holders.values(), strict=True))) == pytest.approx(2088.508416)
    assert max(reserved) > 2088

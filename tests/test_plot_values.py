"""The numbers that the plots draw."""

import pytest

import traceql
from tests.conftest import SYNTHETIC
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

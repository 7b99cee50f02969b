"""Every gain is found, and every prediction is possible: the shared slow steps, and the laws."""

import re
import shlex

import polars as pl
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import traceql
from fixtures.scenario import MS, US
from tests.conftest import CORPUS, SAMPLES, finding, found, needs_corpus, real_traces
from tests.simulator import CALL, LATENCY, Do, changed, kernels, simulate
from tests.test_host_causes import loop
from tests.test_whatif import PIECES
from traceql.analysis.replay.graph import Role
from traceql.analysis.replay.window import window_of
from traceql.analysis.steps.gaps import HANDED

SLOW_STEPS = CORPUS.parent / "slow-steps"
FAULTS = {  # the finding, a word of it, and whether the trace determines the cure
    "loader-between-steps": ("host-bound", "host-work", "probably in the data loader", True),
    "fp32-attention": ("fp32-matmul", None, "bf16", False),
    "item-per-parameter": ("host-bound", "sync-stall", "aten::item", True),
    "ngram-on-cpu": ("host-bound", "host-work", "ngram_proposer.py", True),
    "triton-jit-each-step": ("host-bound", "compilation", "tl.constexpr", True),
    "collector-pauses": ("host-bound", "garbage-collection", "gc.freeze", True),
    "pageable-gradients": ("offload-dominated", "one-way", "Pin", False),
    "rocm-copies-as-kernels": ("offload-dominated", "round-trip", "on the GPU", True),
    "math-attention-fallback": ("unfused-attention", None, "math backend", False),
    "cudnn-benchmark-new-shapes": ("retuning", None, "cudnn.benchmark", False),
    "duplicate-indices": ("slow-kernel", None, "index_select", False),
    "batch-outgrows-graphs": ("graph-miss", None, "up to 96", True),
    "long-tail-rollout": ("long-tail", None, "256", False),
    "preemption-loop": ("repeated-prefill", None, "KV cache", False),
}


@needs_corpus
@pytest.mark.parametrize("name", FAULTS)
def test_slow_steps(name):
    rule, cause, word, is_determined = FAULTS[name]
    slow, cured = (traceql.inspect(SLOW_STEPS / f"{name}{twin}.json.gz") for twin in ("", "-cured"))
    own, first = finding(slow, rule), slow.traces[0].plan[0]
    assert (own.cause, first.rule, first.cause, word in own.message + own.fix) == (cause, rule, cause, True)
    gain = slow.steps["duration_ns"].mean() / cured.steps["duration_ns"].mean()
    assert own.predicted_speedup == pytest.approx(gain, rel=0.1 if is_determined else 0.3)
    assert is_determined or own.assumption
    assert own.where.start_ns < own.where.end_ns
    assert {severity for _, severity, _ in found(cured)} <= {"note"}


@needs_corpus
@pytest.mark.parametrize("name", ["healthy-training", "healthy-serving"])
def test_healthy_look_alikes(name):
    result = traceql.inspect(SLOW_STEPS / f"{name}.json.gz")
    assert (found(result), "near its limit" in repr(result)) == ([], False)


def obeys_the_laws(trace):
    result, menu = traceql.inspect(trace), traceql.whatif(trace)
    gains = {one.rule: one.predicted_speedup for one in result.findings if one.predicted_speedup}
    best = max([1.05, *gains.values()])
    assert [one.change for one in menu.menu if one.rule and one.speedup > best * 1.02] == []
    if gains:
        rule = max(gains, key=gains.get)
        assert traceql.whatif(trace, fix=rule).speedup == gains[rule]

    def gain(**change):
        return traceql.whatif(trace, **change).speedup or float("inf")

    assert gain(faster={".": 1}) == 1
    assert 1 <= gain(faster={".": 2}) <= gain(faster={".": 4}) * (1 + 1e-9)
    assert 1 <= gain(graphs=True) <= gain(without="idle") * (1 + 1e-9)
    # No change to the host or to overlap takes away the work of the busiest stream.
    steps = trace.steps.filter("steady")
    if steps.height and steps["duration_ns"].max() < 2 * steps["duration_ns"].min():
        rows = trace.table("kernels").filter(
            pl.col("step").is_in(steps["step"].implode()), pl.col("collective").is_null()
        )
        added = pl.col("end_ns") - pl.max_horizontal("start_ns", pl.col("end_ns").cum_max().shift(1))
        busiest = rows.sort("start_ns").group_by("device", "stream").agg(ns=added.clip(0).sum())["ns"].max()
        freed = traceql.whatif(trace, overlap=True, graphs=True, without="idle")
        assert freed.before_ns >= freed.after_ns >= 0.98 * (busiest or 0) / steps.height


def idle_time_is_as_in_the_replay(trace):
    """A gap is queued from when the graph says that the record which ends it was handed over."""
    process = trace.analysis.main
    if window_of(process).obstacle:
        return
    graph = window_of(process).graph
    calls, records = graph.source[graph.is_launch], graph.target[graph.is_launch]
    issued = pl.DataFrame({"end_ns": graph.start[records], "in_graph": graph.end[calls] + 50 * US}).cast(pl.Int64)
    issued = issued.with_columns(
        copy_call=pl.Series(graph.start[calls]).set(pl.Series(graph.role[records] != Role.COPY), None)
    )
    gaps = process.gaps.join(issued.unique("end_ns", keep="none"), on="end_ns")
    # Of a copy's call that began behind other work, the graph cannot tell how much was waiting.
    gaps = gaps.filter((pl.col("copy_call") >= pl.col("start_ns")).fill_null(True))
    apart = gaps.select((pl.col("in_graph").clip("start_ns", "end_ns") - HANDED).abs()).to_series()
    assert (apart.max() or 0) <= 50 * US  # the graph knows how long this machine's launch calls take


@needs_corpus
@pytest.mark.parametrize(
    "path", [path for path in real_traces() if "empty" not in path.name], ids=lambda path: path.name
)
def test_the_laws_hold_on_real_traces(path):
    trace = traceql.load(path, cache=False)
    if trace.kernels["launch_id"].count() and trace.kernels["pid"].n_unique() == 1:
        obeys_the_laws(trace)
        idle_time_is_as_in_the_replay(trace)
    else:
        assert traceql.inspect(trace).traces[0].counts["kernels"]


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(PIECES, max_size=4))
def test_the_laws_hold_on_random_programs(tmp_path, pieces):
    simulate(
        [Do("data", 300), *kernels(3, 100), *(do for piece in pieces for do in piece)], tmp_path / "a.json", steps=5
    )
    obeys_the_laws(traceql.load(tmp_path / "a.json"))


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(PIECES, max_size=3))
@example([])
@example([[Do("data", 100)], [Do("data", 1885)]])  # the host's time then decides, so its wake-ups must not count
def test_launches_that_wait_for_their_kernels(tmp_path, pieces):
    program = [*kernels(60, 80, host=40), *(do for piece in pieces for do in piece), Do("sync")]
    blocked = simulate(program, tmp_path / "blocked.json", steps=5, launches_block=True)
    trace = traceql.load(tmp_path / "blocked.json")
    faster = simulate(changed(program, faster={"gemm": 2}), steps=5, launches_block=True)
    assert traceql.whatif(trace, faster={"gemm": 2}).speedup == pytest.approx(blocked / faster, rel=0.01)
    found_there = finding(traceql.inspect(trace), "host-bound")
    assert "CUDA_LAUNCH_BLOCKING" in (found_there.fix if found_there.cause == "blocking-launches" else found_there.what)
    assert trace.steps["backlog_ns"].sum() == 0
    # A blocked run does not tell a call's own time from the GPU's latency, nor show the gap between queued kernels.
    least, most = (blocked / simulate(program, steps=5, call_us=call) for call in (CALL + LATENCY, CALL))
    assert 0.99 * least <= traceql.whatif(trace, fix=["host-bound/blocking-launches"]).speedup <= 1.02 * most
    assert pieces or found_there.cause == "blocking-launches"
    obeys_the_laws(trace)


@pytest.mark.parametrize("depth", [2, 8, 1024])
def test_a_full_queue_is_not_taken_for_blocking_launches(tmp_path, depth):
    simulate(
        [*kernels(40, 200), Do("sync"), Do("host", 900), *kernels(80, 5, host=40)], tmp_path / "a.json", depth=depth
    )
    assert finding(traceql.inspect(tmp_path / "a.json"), "host-bound").cause != "blocking-launches"


@needs_corpus
def test_predictions_that_were_impossible():
    assert traceql.whatif(CORPUS / "torch/vllm-rocm-graph.json.gz", overlap=True).speedup < 1.02
    held = traceql.whatif(SLOW_STEPS / "fp32-attention.json.gz", faster={"attention": 2})
    assert held.speedup == pytest.approx(1.74, rel=0.02)
    freeing = traceql.load(SAMPLES / "torch/allocator-slowdown.json.gz")
    assert traceql.whatif(freeing, without="idle").speedup >= traceql.whatif(freeing, without="hipFree").speedup > 10


def test_kernels_that_overlap_on_one_stream_still_gain(tmp_path):
    def body(run, _):
        for name in ("gemm", "softmax") * 5:
            run.kernel(MS, name, queued=True)
            if name == "softmax":  # it starts early, and waits inside
                run.events[-1] = run.events[-1]._replace(start=run.events[-1].start - 900 * US)
        run.sync()

    assert traceql.whatif(loop(body).write(tmp_path / "a.json"), faster={"softmax": 2}).speedup == pytest.approx(
        4 / 3, rel=0.01
    )


def two_causes(run, step):
    run.pause("next_batch", MS)
    with run.python("torch/x.py(1): call"), run.python("train.py(12): tokenize"):
        run.wait(3 * MS)
    run.pause("Python GC", 12 * MS if step == 3 else 0)
    run.kernel(10 * MS, queued=True)
    run.sync()


def test_the_plan_the_place_and_the_hosts_time(tmp_path, cli):
    path = loop(two_causes).write(tmp_path / "a.json")
    result = traceql.inspect(path)
    own, plan = finding(result, "host-bound"), result.traces[0].plan
    assert (own.where.file, own.where.line, own.where.end_ns - own.where.start_ns) == ("train.py", 12, 3 * MS)
    assert own.evidence["other_causes"] == {"garbage-collection": pytest.approx(16 / 14, rel=0.01)}
    assert [(one.cause, round(one.after_ns / MS)) for one in plan] == [
        ("host-work", 13),
        ("garbage-collection", 11),
        (None, 10),
    ]
    assert (
        traceql.whatif(path, fix=["host-bound", "host-bound/garbage-collection", "data-loader"]).speedup
        == plan[-1].speedup
    )
    row = result.table("host_time").row(0, named=True)
    assert (row["name"], row["line"], row["self_ns"], row["starved_ns"]) == ("tokenize", 12, 18 * MS, 18 * MS)
    for option in traceql.whatif(path).menu:
        assert cli("whatif", path, "--json", *shlex.split(option.change)).json["speedup"] == option.speedup
    assert cli("whatif", path, "--fix", "long-tail").code == 2


def test_what_is_said_only_for_its_gain_fails_no_check(tmp_path, cli):
    path = loop(two_causes).write(tmp_path / "a.json")
    assert {(one.severity, one.gain_only) for one in traceql.inspect(path).findings} == {("note", True)}
    assert (
        cli("check", path, "--fail-on", "host-bound", "--fail-on", "data-loader", "--fail-on", "fp32-matmul").code == 0
    )
    assert found(traceql.inspect(path, settings=traceql.load_settings(min_gain=0.5))) == []


def test_a_step_of_40_000_kernels_gets_its_prediction(tmp_path):
    simulate(kernels(40_000, 2), tmp_path / "a.json", steps=3)
    assert finding(traceql.inspect(tmp_path / "a.json"), "host-bound").predicted_speedup > 4


@needs_corpus
def test_what_an_owner_reads(cli):
    def words(name):
        return cli("inspect", CORPUS / name).words

    sample = traceql.inspect(CORPUS / "torch/two-ranks/rank-0.json.gz")
    assert finding(sample, "host-bound").predicted_speedup > 1.4
    assert "held 99% by the host" in finding(sample, "gpu-waiting").message
    assert "This shortens both" in words("torch/qwen-h100.json.gz")
    assert "earlier work (inferred from hipMemcpyWithStream" in (decode := words("torch/sglang-decode.json.gz"))
    assert "speculative decoding" in decode
    assert "unflatten_dense_tensors" in traceql.load(CORPUS / "torch/ddp-nccl.json.gz").table("gaps")["host"][0]
    offered = shlex.split(re.search(r"try (--step \S+)", words("nsys/mamba-cuda-graphs.sqlite"))[1])
    assert offered[1] == "^cudaGraphLaunch$"
    assert cli("inspect", "--json", CORPUS / "nsys/mamba-cuda-graphs.sqlite", *offered).json["traces"][0]["steps"][
        "count"
    ]

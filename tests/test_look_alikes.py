"""Synthetic captures in which one thing looks like another, each beside the case that it resembles."""

import random
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import traceql
from fixtures.scenario import MS, US, Scenario
from tests.conftest import finding, found
from tests.test_host_causes import loop

NOTIFY = "void deep_ep::internode::notify_dispatch<false, 8>(int const*)"
few = settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])


def expert_layers(compute_ns, host_ns):
    """The host is silent after each notify: for `host_ns`, or if that is None, until the kernel is about to end."""

    def body(run, _):
        for _ in range(4):
            run.kernel(compute_ns, queued=True)
            run.kernel(200 * US, NOTIFY, queued=True)
            run.wait(host_ns or run.events[-1].end - 60 * US - run.now)
            run.call("cudaEventQuery", US)
            run.wait(100 * US)

    return loop(body)


@few
@given(st.integers(2, 30))
def test_a_host_that_polls_for_a_kernel_follows_the_gpu(inspected, milliseconds):
    result = inspected(expert_layers(milliseconds * MS, None))
    faster = traceql.whatif(result.traces[0].path, faster={"gemm": 2})
    assert faster.speedup == pytest.approx(
        result.steps["duration_ns"][2] / faster_step(inspected, milliseconds), rel=0.02
    )


def faster_step(inspected, milliseconds):
    return inspected(expert_layers(milliseconds * MS // 2, None)).steps["duration_ns"][2]


def test_host_work_after_a_collective_is_no_polling(inspected):
    path = inspected(expert_layers(5 * MS, 7 * MS)).traces[0].path
    assert traceql.whatif(path, faster={"gemm": 2}).speedup == pytest.approx(1, abs=0.01)


def phase_shares(result):
    return {phase.name: round(phase.share, 1) for phase in result.traces[0].phases if phase.share > 0.05}


def backward(run, ns):
    run.tid += 1
    with run.op("autograd::engine::evaluate_function: CustomBackward"):
        run.kernel(ns)
    run.tid -= 1


def test_a_custom_layers_forward_between_two_backward_passes():
    def body(run, _):
        for _ in range(4):
            with run.op("custom::linear"):
                run.kernel(4 * MS)
            backward(run, 6 * MS)
        with run.range("Optimizer.step#SGD.step"):
            run.kernel(100 * US, "multi_tensor_apply_kernel")

    run = loop(body)
    assert phase_shares(traceql.inspect(run.write(Path("run.json")))) == {"forward": 0.4, "backward": 0.6}


def test_a_hidden_collective_does_not_prolong_its_phase():
    def body(run, _):
        for _ in range(4):
            with run.range("attn(B)"):
                backward(run, 6 * MS)
                run.stream += 1
                run.kernel(3 * MS, "ncclDevKernel_AllReduce_RING_LL", queued=True)
                run.stream -= 1
            with run.range("attn(F)"):
                run.kernel(4 * MS)

    assert phase_shares(traceql.inspect(loop(body).write(Path("run.json")))) == {"forward": 0.4, "backward": 0.6}


@pytest.mark.parametrize(("is_inside", "cause"), [(True, "cold-start"), (False, "host-work")])
def test_a_silence_within_a_scripted_function_is_its_compiler(is_inside, cause):
    run = Scenario()
    run.kernel(5 * MS)
    run.wait(0 if is_inside else 150 * MS)
    with run.op("distance"):
        run.wait(150 * MS if is_inside else 0)
        run.kernel(MS, "fused_sub_pow_add")
    run.kernel(5 * MS)
    assert finding(traceql.inspect(run.write(Path("run.json"))), "host-bound").cause == cause


@pytest.mark.parametrize(("direction", "advice"), [("h2d", "non_blocking=True"), ("d2h", "read them back once")])
def test_a_stall_is_advised_by_the_direction_of_its_copy(inspected, direction, advice):
    def body(run, _):
        for _ in range(50):
            run.kernel(600 * US, queued=True)
            run.copy(2 * US, direction, 8, queued=True)
            run.sync()
            run.wait(300 * US)

    stall = finding(inspected(loop(body)), "host-bound")
    assert (stall.cause, advice in stall.fix) == ("sync-stall", True)


@few
@given(st.integers(0, 1000))
def test_a_slow_stretch_with_holes_is_no_cycle(inspected, seed):
    holes = random.Random(seed).sample(range(42, 78), 2)
    result = inspected(loop(lambda run, at: run.kernel((20 if 40 <= at < 80 and at not in holes else 10) * MS), 140))
    assert result.traces[0].steps.cycle_steps is None


def test_leaving_the_process_is_no_part_of_the_last_step(inspected):
    run = Scenario()
    for _ in range(8):
        run.graph(10 * MS)
        run.sync()
    run.wait(400 * MS)
    run.call("cuLibraryUnload")
    assert inspected(run, step="^cudaGraphLaunch$").steps["duration_ns"].max() < 11 * MS


def test_a_last_pass_that_its_marking_kernel_cuts_short_is_not_steady(inspected):
    run = Scenario()
    for _ in range(8):
        for number in range(10):
            run.kernel(MS, f"kernel_{number}")
    steps = inspected(run, step="^kernel_3$").steps
    assert steps["steady"].to_list() == [True] * 7 + [False]


@pytest.mark.parametrize("updates", [1, 10])
def test_one_marker_around_a_whole_loop_gets_a_hint(cli, updates):
    def body(run, _):
        for _ in range(updates):
            run.kernel(MS)
            with run.range("Optimizer.step#Adam.step"):
                run.kernel(100 * US, "multi_tensor_apply_kernel")

    words = cli("inspect", loop(body, 1).write(Path("run.json"))).words
    assert (r"try --step '^Optimizer\.step'" in words) == (updates > 1)


@pytest.mark.parametrize("is_in_one_place", [True, False])
def test_a_late_host_is_named_only_for_work_that_it_has_more_of(is_in_one_place):
    """Every rank spends most of its time in `aten::add`, but only on the others does one call fill it."""
    for rank in range(4):
        run, is_late = Scenario(rank, 4), rank == 2
        for step in range(12):
            with run.range(f"ProfilerStep#{step}"):
                end = run.now + 15 * MS
                with run.op("aten::add"):
                    run.wait(8 * MS) if is_late else run.call("cudaEventQuery", 8 * MS)
                if is_late:
                    run.pause("tokenize", 4 * MS) if is_in_one_place else run.wait(4 * MS)
                run.kernel(2 * MS)
                run.collective(end - run.now)
                run.now = run.events[-2].end
                run.sync()
        run.write(Path("job", f"{rank}.json"))
    assert finding(traceql.inspect("job"), "straggler").evidence["work"] == ["tokenize"] * is_in_one_place


@pytest.mark.parametrize("is_updated", [True, False])
def test_a_graph_that_is_updated_in_each_pass_is_at_work(inspected, is_updated):
    def body(run, _):
        run.call("cudaStreamBeginCapture")
        for _ in range(20):
            run.call("cudaLaunchKernel")
        run.call("cudaStreamEndCapture")
        run.call("cudaGraphExecUpdate" if is_updated else "cudaGraphInstantiate")
        run.graph(10 * MS)

    assert ("graph-capture" in [each.rule for each in inspected(loop(body)).findings]) == (not is_updated)


@pytest.mark.parametrize(("loading_ms", "said"), [(40, [("host-bound", "note", "cold-start")]), (5, [])])
def test_start_up_is_said_though_the_gpu_is_mostly_busy(inspected, loading_ms, said):
    run = Scenario()
    run.kernel(50 * MS)
    run.call("cuModuleLoadData", loading_ms * MS)
    run.kernel(50 * MS, "softmax")
    assert found(inspected(run)) == said


@pytest.mark.parametrize(("other_work_ms", "is_shared"), [(1, True), (200, False)])
def test_a_few_stretched_runs_are_no_shared_gpu(inspected, other_work_ms, is_shared):
    def body(run, step):
        run.kernel(other_work_ms * MS)
        for number in range(8):
            run.kernel((700 if (step + number) % 3 == 0 else 100) * US, f"kernel_{number}")
        run.kernel(100 * US, queued=True)
        run.events[-1] = run.events[-1]._replace(start=run.now + 30 * MS, end=run.now + 31 * MS)
        run.call("cudaDeviceSynchronize", 31 * MS)

    assert ("gpu-shared" in [each.rule for each in inspected(loop(body)).findings]) == is_shared


def test_fusing_does_not_remove_a_module_load():
    run = Scenario()
    run.kernel(10 * MS)
    for operator, loading_ns in (("add", 0), ("clamp", 0), ("mean", 9 * MS)):
        with run.op(f"aten::{operator}"):
            run.wait(loading_ns)
            run.kernel(20 * US, f"void at::native::vectorized_elementwise_kernel<4, {operator}>()")
    assert traceql.whatif(run.write(Path("run.json")), fix=["unfused-elementwise"]).speedup < 1.02

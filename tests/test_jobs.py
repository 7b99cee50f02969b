import os
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import traceql
from fixtures import stories
from fixtures.scenario import MS, S, Scenario
from tests.conftest import ROOT, SYNTHETIC, TRACEQL, finding, spawn
from traceql.running import engines, ray_engine


def job(runs, directory="job", suffix="json"):
    for index, run in enumerate(runs):
        run.write(Path(directory, f"{index}.{suffix}"))
    return directory


def rules(result):
    return {one.rule for one in result.findings if not one.gain_only}


@pytest.mark.parametrize("suffix", ["json", "sqlite"])
def test_a_straggler_is_named_with_what_it_did_instead(suffix):
    runs = [stories.job_rank(rank, 4, late_rank=2) for rank in range(4)]
    for run in runs:
        run.origin_ns += run.rank * 300 * MS  # the hosts' clocks disagree by more than the capture is long
    evidence = finding(traceql.inspect(job(runs, suffix=suffix)), "straggler").evidence
    assert (evidence["rank"], evidence["instead"], evidence["last"]) == (2, "data", 18)
    assert evidence["share"] == pytest.approx(2 / 13, abs=0.01)


def test_the_collectives_table_shows_who_waits():
    table = traceql.inspect(SYNTHETIC / "straggler").table("collectives")
    assert table["waiting_ns"].to_list() == pytest.approx(
        [0 if rank == 5 else 36 * MS for rank in range(8)], abs=2 * MS
    )
    assert table["bus_gb_per_s"][5] == pytest.approx(4e6 * 2 * 7 / 8 / (0.95 * MS), rel=0.05)


def test_a_straggler_among_the_processes_of_one_export(tmp_path):
    run = Scenario()
    for rank in range(3):
        own = stories.job_rank(rank, 3, late_rank=1).events
        run.events += [event._replace(pid=200 + rank, args=event.args | {"device": rank}) for event in own]
    assert finding(traceql.inspect(run.write(tmp_path / "a.sqlite")), "straggler").pid == 201


@pytest.mark.parametrize("marker", ["ProfilerStep#{}", "Step_{}", "iteration {}"])
def test_ranks_whose_captures_began_at_different_steps_are_matched_by_number(marker):
    runs = [Scenario(rank, 2) for rank in range(2)]
    for run in runs:
        for step in range(run.rank, 14):  # the ranks are in balance, and each step sends less than the last
            with run.range(marker.format(step)):
                run.kernel(MS)
                run.collective((30 - 2 * step) * MS)
    assert "straggler" not in rules(traceql.inspect(job(runs)))


def stage(rank, kind, group, ms):
    run = Scenario(rank, 4)
    for step in range(12):
        with run.range(f"ProfilerStep#{step}"):
            run.kernel((30 - ms) * MS)
            run.collective(ms * MS - rank * 1000, kind, group)
    return run


@pytest.mark.parametrize("suffix", ["json", "sqlite"])
def test_balanced_jobs_and_pipeline_stages_are_quiet(suffix):
    balanced = [stories.job_rank(rank, 4) for rank in range(4)]
    pipeline = [stage(rank, "SendRecv", "0", 1 if rank == 3 else 5) for rank in range(4)]
    unequal_groups = [stage(rank, "AllReduce", str(rank // 2), 1 + rank // 2 * 4) for rank in range(4)]
    for name, runs in (("a", balanced), ("b", pipeline), ("c", unequal_groups)):
        assert rules(traceql.inspect(job(runs, name, suffix))) == set()


def test_missing_ranks_and_what_makes_a_job():
    runs = [stories.job_rank(rank, 4) for rank in (0, 1, 3)]
    assert finding(traceql.inspect(job(runs)), "missing-rank").evidence["missing"] == [2]
    runs[1].origin_ns += 3600 * S
    runs[2].world_size = 8
    assert {one.severity for one in traceql.inspect(job(runs)).findings} == {"note"}  # each is a lone rank


def test_several_captures_of_each_rank_and_roles():
    for role in ("trainer", "rollout"):
        for hour in range(2):
            for rank in range(2):
                run = stories.job_rank(rank, 2, late_rank=1 if (role, hour) == ("trainer", 1) else None)
                run.origin_ns += hour * 3600 * S
                run.write(Path(role, f"{hour}-{rank}.json"))
    result = traceql.inspect(".")
    assert finding(result, "straggler").evidence["path"] == "./trainer/1-1.json"
    assert "rollout ranks 0-1 (4 captures); trainer ranks 0-1 (4 captures)" in " ".join(repr(result).split())


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("dp0_pp0_tp3_rank3.17.pt.trace.json", 3),
        ("t-rank-12.json", 12),
        ("1.5-TP-2.trace.json", 2),
        ("rank_7/a.json", 7),
        ("frank1.json", None),
    ],
)
def test_the_rank_comes_from_the_trace_else_the_name(name, rank, tmp_path):
    assert traceql.load(stories.training().write(tmp_path / name)).rank == rank
    assert traceql.load(stories.job_rank(1, 2).write(tmp_path / name)).rank == 1


def test_many_ranks_fit_one_screen(cli):
    for rank in range(128):
        run = stories.idle_window() if 8 <= rank < 16 else stories.training(3, 20 * MS if rank == 70 else 10 * MS)
        run.rank, run.world_size = rank, 128
        run.write(Path("job", f"{rank}.json"))
    outcome = cli("inspect", "job")
    assert len(outcome.out.splitlines()) <= 24
    assert "ranks 8-15: empty-capture (idle-window)" in outcome.out
    assert "outliers: rank 70 (20.0 ms)" in outcome.words


def test_workers_give_the_same_result_with_the_parents_code_and_none_from_the_working_directory(monkeypatch, tmp_path):
    expected = traceql.inspect(SYNTHETIC).to_dict()
    Path("installed").mkdir()
    for module in ("installed/traceql.py", "loky.py", "signal.py"):
        Path(module).write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "installed"))
    monkeypatch.setattr(engines, "_WORKERS_FROM_BYTES", 0)
    assert traceql.inspect(SYNTHETIC).to_dict() == expected
    assert not Path("imported").exists()


def test_workers_start_from_a_process_that_is_itself_a_child():
    script = (
        "import multiprocessing, sys, traceql; from traceql.running import engines\n"
        "engines._WORKERS_FROM_BYTES = 0\n"
        "def work(): print([trace.rank for trace in traceql.inspect(sys.argv[1]).traces])\n"
        "child = multiprocessing.get_context('fork').Process(target=work); child.start(); child.join()"
    )
    outcome = spawn(sys.executable, "-c", script, SYNTHETIC / "straggler")
    assert outcome.out.strip() == str(list(range(8))), outcome.err
    assert not outcome.err  # workers that die as they start are retried one by one, so only their tracebacks tell


CRASHING = """
import os, pathlib
from traceql.running.loading import reduce_file as real

def reduce_file(path, **options):
    if "rank3" in path or ("rank5" in path and not os.path.exists({flag!r})):
        if "rank5" in path:
            pathlib.Path({flag!r}).touch()
        os._exit(1)
    return real(path, **options)
"""


@pytest.mark.parametrize("engine", ["local", "ray"])
def test_a_worker_that_dies_is_retried_then_reported_for_its_file_alone(engine, tmp_path):
    (tmp_path / "crashing.py").write_text(CRASHING.format(flag=str(tmp_path / "died-once")))
    script = (
        "import sys, crashing, traceql; from traceql.running import engines\n"
        "engines._WORKERS_FROM_BYTES, engines.reduce_file = 0, crashing.reduce_file\n"
        "result = traceql.inspect(sys.argv[1], engine=sys.argv[2])\n"
        "print([trace.rank for trace in result.traces], *(error.message for error in result.errors))"
    )
    outcome = spawn(
        sys.executable,
        "-c",
        script,
        SYNTHETIC / "straggler",
        engine,
        env=os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"},
    )
    assert outcome.out.startswith("[0, 1, 2, 4, 5, 6, 7] The worker that read it died twice"), outcome.err
    assert (tmp_path / "died-once").exists()


def test_ray_gives_the_same_result_and_stays_on_loopback():
    addresses, done = set(), threading.Event()
    earlier = set(psutil.Process().children(recursive=True))  # other tests' browsers and trackers are not Ray's

    def watch():
        while not done.wait(0.2):
            for child in set(psutil.Process().children(recursive=True)) - earlier:
                with suppress(psutil.Error):
                    addresses.update(end.ip for one in child.net_connections() for end in (one.laddr, one.raddr) if end)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        results = [traceql.inspect(SYNTHETIC, engine="ray").to_dict() for _ in range(2)]
    finally:
        done.set()
        watcher.join()
    assert results == [traceql.inspect(SYNTHETIC).to_dict()] * 2
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_local_ray_workers_keep_the_priority_of_their_caller():
    with ray_engine._connected(None, 1) as ray:
        assert ray.get(ray.remote(lambda: os.nice(0)).remote()) == os.nice(0)


def test_a_named_ray_cluster_is_used(cli):
    with ray_engine._connected(None, 1) as ray:
        address = ray.get_runtime_context().gcs_address
        variables = {
            "RAY_ADDRESS": address,
            "RAY_AUTH_TOKEN": ray_engine._TOKEN,
            "RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token"),
        }
        outcome = spawn(
            *TRACEQL, "inspect", "--json", "--engine", "ray", SYNTHETIC / "straggler", env=os.environ | variables
        )
        jobs = len(ray._private.state.jobs())
    assert (outcome.json, jobs) == (cli("inspect", "--json", SYNTHETIC / "straggler").json, 2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        dead = spawn(
            *TRACEQL, "inspect", "--engine", "ray", "--address", f"127.0.0.1:{unused.getsockname()[1]}", SYNTHETIC
        )
    assert (dead.code, "check --address" in dead.err) == (2, True)

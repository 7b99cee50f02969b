import os
import subprocess
from pathlib import Path

import pytest

import traceql
from fixtures import stories
from tests.conftest import TRACEQL
from traceql.model.frames import FRAMES
from traceql.running import cache, loading


@pytest.fixture(autouse=True)
def every_file_is_large(monkeypatch):
    monkeypatch.setattr(cache, "CACHE_FROM_BYTES", 0)


@pytest.fixture(params=["a.json", "a.sqlite"])
def path(request, tmp_path):
    return stories.rl(offload=True).write(tmp_path / request.param)


def stored():
    return [file for file in Path(os.environ["TRACEQL_CACHE_DIR"]).rglob("*") if file.is_file()]


def test_a_second_look_reads_nothing_and_gives_the_same(path, cli, monkeypatch):
    fresh, uncached = cli("inspect", "--json", "--no-cache", path), traceql.load(path, cache=False)
    assert not stored()
    assert cli("inspect", "--json", path) == fresh
    assert traceql.load(path).kernels["grid_x"][0] == 8  # not served from inspect's leaner entry
    monkeypatch.setattr(loading, "read", None)
    assert cli("inspect", "--json", path) == fresh
    assert cli("inspect", "--json", "--step", "actor", path).json["traces"][0]["steps"]["marker"] == "actor_train"
    assert all(traceql.load(path).table(name).equals(uncached.table(name)) for name in FRAMES)


def test_a_changed_file_is_never_stale(path, cli):
    cli("inspect", path)
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(b"rms_norm", b"new_norm"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "new_norm" in cli("inspect", path).out


def test_a_broken_or_unwritable_cache_is_harmless(path, cli, monkeypatch):
    expected = cli("inspect", path)
    for file in stored():
        file.write_bytes(file.read_bytes()[:-9])
    assert cli("inspect", path) == expected
    monkeypatch.setenv("TRACEQL_CACHE_DIR", str(path / "under-a-file"))
    assert cli("inspect", path) == expected


def test_a_full_disk_is_harmless_and_leaves_nothing(path, cli, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    assert (cli("inspect", path).code, stored()) == (0, [])


def test_the_size_is_bounded(path, cli, monkeypatch):
    cli("inspect", path)
    assert stored()
    monkeypatch.setenv("TRACEQL_CACHE_MAX_MB", "0")
    cli("inspect", path)
    assert not stored()


def test_two_processes_at_once(tmp_path):
    path = stories.training(12_000).write(tmp_path / "large.json")
    runs = [subprocess.Popen([*TRACEQL, "inspect", "--json", path], stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (run.communicate()[0] for run in runs)
    assert (first, [run.returncode for run in runs]) == (second, [0, 0])
    assert sum(file.name == "kernels.parquet" for file in stored()) == 1

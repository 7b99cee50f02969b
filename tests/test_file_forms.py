"""Ordinary forms of a trace give exactly the clean result."""

import gzip
import json
import os
import random
import sqlite3
from contextlib import closing

import polars as pl
import pytest
import zstandard

import traceql
from fixtures import stories
from tests.conftest import TRACEQL, spawn, without_paths
from traceql.model.frames import EVENT_FRAMES
from traceql.readers.chrome import chunks, pool


@pytest.fixture
def clean(tmp_path):
    return stories.training().write(tmp_path / "clean.json")


def frames(path):
    trace = traceql.load(path)
    assert trace.complete
    return {
        name: sorted(getattr(trace, name).select(pl.exclude("^.*id$"), pl.col("^[pt]id$")).rows(), key=str)
        for name in EVENT_FRAMES
    }


def dumped(change=lambda events: events, **layout):
    def form(text):
        trace = json.loads(text)
        return json.dumps(trace | {"traceEvents": change(trace["traceEvents"])}, **layout).encode()

    return form


def as_pairs(events):
    ends = ({"ph": "E", "pid": e["pid"], "tid": e["tid"], "ts": e["ts"] + e["dur"]} for e in events)
    begins = ({key: value for key, value in e.items() if key != "dur"} | {"ph": "B"} for e in events)
    return [half for pair in zip(begins, ends, strict=True) for half in pair]


def stringly(value):
    if isinstance(value, dict):
        return {key: stringly(inner) for key, inner in value.items()}
    return [stringly(inner) for inner in value] if isinstance(value, list) else str(value)


def bare(text):
    return text[text.index(b'"traceEvents": ') + 15 : -2]


FORMS = {
    "indented": dumped(indent=2),
    "one line": dumped(separators=(",", ":")),
    "sorted keys": dumped(sort_keys=True),
    "shuffled": dumped(lambda events: random.Random(1).sample(events, len(events))),
    "pairs": dumped(as_pairs),
    "pairs in time order": dumped(lambda events: sorted(as_pairs(events), key=lambda event: event["ts"])),
    "numbers as strings": dumped(stringly),
    "objects in args": dumped(lambda events: [e | {"args": e["args"] | {"x": [{"ph": 1}, {"ph": 2}]}} for e in events]),
    "NaN": lambda text: text.replace(b'"args": {"c', b'"args": {"x": NaN, "y": -Infinity, "c'),
    "inf": lambda text: text.replace(b'"args": {"g', b'"args": {"x": inf, "y": [-nan], "g'),
    "broken text in args": lambda text: text.replace(b'"args": {"g', b'"args": {"stack": "C:\\x "a"", "g'),
    "broken metadata": lambda text: text.replace(b"synthetic", b"C:\\Users\\me"),
    "nested traceEvents key": lambda text: text.replace(b'"WARNING"', b'"x": {"traceEvents": []}, "WARNING"'),
    "trailing comma": lambda text: text.replace(b"\n]}", b",\n]}"),
    "trailing comma in events": lambda text: text.replace(b"0},\n", b"0,},\n"),
    "trailing comma after events": lambda text: text.replace(b"\n]}", b"],}"),
    "unknown first key": dumped(lambda events: [{"x": 1} | event for event in events] + [{}] * 3),
    "BOM and CRLF": lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
    "UTF-16": lambda text: text.decode().encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.decode().encode("utf-16-be"),
    "gzip": gzip.compress,
    "gzip members": lambda text: gzip.compress(text[:999]) + gzip.compress(text[999:]) + b"\0" * 9,
    "zstd frames": lambda text: zstandard.compress(text[:999]) + zstandard.compress(text[999:]),
    "bare array": bare,
    "unclosed array": lambda text: bare(text)[:-2] + b",\n",
}


@pytest.mark.parametrize("chunk_bytes", [50, 1 << 20])
@pytest.mark.parametrize("form", FORMS)
def test_forms(form, chunk_bytes, clean, tmp_path, monkeypatch):
    expected = frames(clean)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", chunk_bytes)
    (odd := tmp_path / "odd.txt").write_bytes(FORMS[form](clean.read_bytes()))
    assert frames(odd) == expected


@pytest.mark.parametrize(
    ("written", "name"),
    [
        (b'print("a", "b")\nnext', 'print("a", "b")\nnext'),
        (b"C:\\Users\\lib\\", "C:\\Users\\lib\\"),
        (b"\x01\xff", "\x01\ufffd"),
        (b'a}, {\\"ph\\": \\"X\\"}]', 'a}, {"ph": "X"}]'),
        (b'x"}, {y', 'x"}, {y'),
        (b"tab\\tand \\ud800", "tab\tand ?"),
    ],
)
def test_names(written, name, clean, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 50)
    clean.write_bytes(clean.read_bytes().replace(b"gemm_kernel", written))
    trace = traceql.load(clean)
    assert (trace.complete, trace.kernels["name"].to_list()) == (True, [name, "elementwise_kernel"] * 6)


def test_epoch_microseconds_keep_their_nanoseconds(tmp_path):
    events = (f'{{"ph":"X","cat":"kernel","name":"k","ts":1712195495502094.{ns},"dur":1e-3}}' for ns in (565, 567))
    (path := tmp_path / "a.json").write_text(f"[{','.join(events)}]")
    trace = traceql.load(path)
    assert (trace.origin_ns, trace.kernels["end_ns"].to_list()) == (1712195495502094565, [1, 3])


@pytest.mark.parametrize("form", ["indented", "gzip", "inf", "pairs"])
def test_workers_give_the_same_frames(form, clean, monkeypatch):
    expected = frames(clean)
    clean.write_bytes(FORMS[form](clean.read_bytes()))
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 300)
    monkeypatch.setattr(pool, "PARALLEL_FROM_BYTES", 0)
    monkeypatch.setattr(pool, "available_cores", lambda: 2)
    assert frames(clean) == expected


@pytest.mark.parametrize("suffix", ["json", "sqlite"])
def test_odd_paths_stdin_and_pipes(suffix, cli, tmp_path):
    path = stories.training().write(tmp_path / "a b#c?d%20é[1]" / f"t'[x] ?#%.{suffix}")
    before = path.read_bytes()
    path.parent.chmod(0o555)
    expected = without_paths(cli("inspect", "--json", path).json)
    assert expected["traces"][0]["counts"]["kernels"] == 12
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])  # noqa: PTH208
    for argument in ("-", "/dev/stdin"):
        piped = spawn(*TRACEQL, "inspect", "--json", argument, input=gzip.compress(before))
        assert without_paths(piped.json) == expected


def test_an_export_with_fewer_columns(tmp_path):
    path = stories.training().write(tmp_path / "a.sqlite")
    expected = traceql.inspect(path).steps
    with closing(sqlite3.connect(path)) as database:
        for change in ("DROP COLUMN globalPid", "DROP COLUMN gridX", "RENAME COLUMN demangledName TO shortName"):
            database.execute(f"ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL {change}")
    assert traceql.inspect(path).steps.equals(expected)
    assert traceql.load(path).kernels.select("name", "grid_x").row(0) == ("gemm_kernel", None)


def test_a_write_ahead_export_gains_no_files(tmp_path):
    path = stories.training().write(tmp_path / "a.sqlite")
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode = WAL")
    assert (traceql.load(path).kernels.height, list(tmp_path.iterdir())) == (12, [path])


@pytest.mark.parametrize("indent", [None, 1])
def test_whole_events_and_pairs_mix_within_a_frame(indent, tmp_path):
    host = {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 1, "tid": 1}
    gpu = {"cat": "kernel", "name": 'a"\0b', "pid": 0, "tid": 7}
    events = [
        host | {"ph": "X", "ts": " 10.5 ", "dur": "1", "args": {"correlation": 1}},
        host | {"ph": "B", "ts": 12.5, "args": {"correlation": 2}},
        {"ph": "E", "pid": 1, "tid": 1, "ts": 13.5},
        gpu | {"ph": "X", "ts": 20.5, "dur": 1, "args": {"correlation": 1}},
        gpu | {"ph": "B", "ts": 22.5, "args": {"correlation": 2}},
        {"ph": "E", "pid": 0, "tid": 7, "ts": 25.5},
        host | {"ph": "X", "ts": "1 2", "dur": [1, 2], "args": {"correlation": 3}},
    ]
    (path := tmp_path / "mixed.json").write_text(json.dumps({"traceEvents": events}, indent=indent))
    trace = traceql.load(path)
    calls, kernels = (
        frame.select("correlation", "start_ns", "end_ns").sort("correlation").rows()
        for frame in (trace.api_calls, trace.kernels)
    )
    assert calls == [(1, 0, 1000), (2, 2000, 3000), (3, None, None)]
    assert kernels == [(1, 10_000, 11_000), (2, 12_000, 15_000)]
    assert set(trace.kernels["name"]) == {gpu["name"]}

"""Large inputs, made by repeating real traces along the time axis."""

import gzip
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

_NUMBERED = re.compile(rb'("ts": ?|"correlation": ?|"External id": ?|ProfilerStep#|"ph": "[sf]", "id": ?)(\d+)')
_GAP_US = 100


def repeat_chrome(source: Path, target: Path, times: int) -> None:
    """The text keeps its layout; only times, ids and step numbers move on."""
    text = gzip.decompress(source.read_bytes())
    first = text.index(b"[", text.index(b'"traceEvents"')) + 1
    last = list(re.finditer(rb'\}\s*\]\s*(,\s*"\w+"\s*:|\}\s*$)', text))[-1].start() + 1
    pieces = _NUMBERED.split(text[first:last])
    keys, numbers = pieces[1::3], [int(number) for number in pieces[2::3]]
    spans = re.findall(rb'"ts": ?(\d+)[.\d]*,\s*"dur": ?(\d+)', text)
    period = max(int(ts) + int(dur) for ts, dur in spans) - min(int(ts) for ts, _ in spans) + _GAP_US
    steps = len({number for key, number in zip(keys, numbers, strict=True) if key.startswith(b"Profiler")})
    strides = [period if b'"ts"' in key else steps if key.startswith(b"Profiler") else 10**6 for key in keys]
    with target.open("wb") as file:
        file.write(text[:first])
        for copy in range(times):
            pieces[2::3] = [b"%d" % (number + copy * stride) for number, stride in zip(numbers, strides, strict=True)]
            file.write((b"," if copy else b"") + b"".join(pieces))
        file.write(text[last:])


def repeat_export(source: Path, target: Path, times: int) -> None:
    shutil.copyfile(source, target)
    with closing(sqlite3.connect(target)) as database, database:
        database.execute("PRAGMA journal_mode = OFF")
        period, ids = database.execute(
            "SELECT max(end), max(correlationId) FROM CUPTI_ACTIVITY_KIND_RUNTIME"
        ).fetchone()
        strides = {"start": period, "end": period, "timestamp": period, "correlationId": ids}
        tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND (name GLOB 'CUPTI_*' OR name = 'OSRT_API')"
        for (table,) in database.execute(tables).fetchall():
            columns = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
            (rows,) = database.execute(f"SELECT max(rowid) FROM {table}").fetchone()
            for copy in range(1, times):
                values = ", ".join(f"{name} + {copy * strides[name]}" if name in strides else name for name in columns)
                database.execute(f"INSERT INTO {table} SELECT {values} FROM {table} WHERE rowid <= {rows or 0}")


def idle_steps(target: Path, count: int) -> None:
    """Synthetic: a polling loop, each pass with a marker, seven scalar operators and an event query."""
    kinds = [("cpu_op", name) for name in ("aten::empty", "aten::item", "aten::_local_scalar_dense")]
    with target.open("w") as file:
        file.write('{"schemaVersion": 1, "traceEvents": [\n')
        for step in range(count):
            events = [
                ("user_annotation", f"ProfilerStep#{step}"),
                *kinds,
                *kinds,
                kinds[0],
                ("cuda_runtime", "cudaEventQuery"),
            ]
            file.writelines(
                f'{"," if step or index else ""}{{"ph": "X", "cat": "{category}", "name": "{name}", '
                '"pid": 9, "tid": 9, '
                f'"ts": {10**9 + step * 100 + index * 10}.125, "dur": {5 if index else 99}.5, '
                f'"args": {{"External id": {step * 9 + index}, "Record function id": 0, "Ev Idx": {step}}}}}\n'
                for index, (category, name) in enumerate(events)
            )
        file.write("]}")


def job(source: Path, directory: Path, ranks: int) -> None:
    """Copies of one rank's trace, each claiming another rank."""
    compressed = source.suffix == ".gz"
    text = gzip.decompress(source.read_bytes()) if compressed else source.read_bytes()
    directory.mkdir()
    for rank in range(ranks):
        own = re.sub(rb'"rank": \d+, "world_size": \d+', b'"rank": %d, "world_size": %d' % (rank, ranks), text, count=1)
        target = directory / f"rank{rank}.json{'.gz' if compressed else ''}"
        target.write_bytes(gzip.compress(own, compresslevel=1) if compressed else own)

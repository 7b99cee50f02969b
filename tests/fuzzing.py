"""Seeded fuzzing of both readers: `python -m tests.fuzzing [CASES [FIRST_SEED]]`.

Valid JSON must read as the standard library reads it. A cut or flipped file must give a result or a TraceError, and a
cut one must never be called complete.
"""

import gzip
import json
import random
import sys
import tempfile
from decimal import Decimal
from pathlib import Path
from unittest import mock

import traceql
from fixtures import stories
from traceql.readers import read
from traceql.readers.chrome import chunks

PIECES = ['"', "\\", "}", "{", "]", "[", ",", "}, {", '}, {"ph": "X"', "\n", "\t", "\0", "é", "😀", "a", " ", ":", "#"]


def _name(dice):
    return "".join(dice.choices(PIECES, k=dice.randrange(6)))


def _value(dice, depth=0):
    kind = dice.randrange(6 if depth < 3 else 4)
    if kind < 4:
        return (_name(dice), dice.random(), None, float(dice.choice(["nan", "inf", "1"])))[kind]
    values = [_value(dice, depth + 1) for _ in range(dice.randrange(3))]
    return values if kind == 4 else {dice.choice(["ph", "ts", "name", _name(dice)]): value for value in values}


def _shuffled(dice, mapping):
    return dict(dice.sample(sorted(mapping.items()), len(mapping)))


def against_the_standard_parser(dice, path, _):
    events = [
        _shuffled(
            dice,
            {"ph": dice.choice("XXXi"), "cat": "kernel", "name": _name(dice), "pid": 0, "tid": 7}
            | {"ts": dice.randrange(10**9, 2 * 10**9) / 1000, "dur": dice.randrange(10**6) / 1000}
            | {"args": {"correlation": index, "x": _value(dice)}},
        )
        for index in range(dice.randrange(1, 12))
    ]
    document = _shuffled(dice, {"traceEvents": events, "before": _value(dice), "after": _value(dice)})
    text = json.dumps(
        document if dice.random() < 0.8 else events, indent=dice.choice([None, 0, 2]), ensure_ascii=dice.random() < 0.5
    )
    path.write_bytes(gzip.compress(text.encode()) if dice.random() < 0.3 else text.encode())
    parsed = json.loads(text, parse_float=Decimal)
    spans = [event for event in (parsed["traceEvents"] if isinstance(parsed, dict) else parsed) if event["ph"] == "X"]
    first = min((event["ts"] for event in spans), default=0)
    expected = [
        (e["name"], (e["ts"] - first) * 1000, (e["ts"] + e["dur"] - first) * 1000, e["args"]["correlation"])
        for e in spans
    ]
    recording = read(str(path))
    assert recording["kernels"].select("name", "start_ns", "end_ns", "correlation").rows() == expected
    assert not recording.meta.damage


def damaged(dice, path, originals):
    data, is_cut = bytearray(dice.choice(originals)), dice.random() < 0.35
    if is_cut:
        del data[dice.randrange(len(data) - 1) :]
    else:
        filled = [index for index in (dice.randrange(len(data)) for _ in range(400)) if data[index]]
        for index in filled[: dice.randint(1, 4)]:  # most of a small database is unused zeros
            data[index] = dice.choice([data[index] ^ 1 << dice.randrange(8), dice.randrange(256)])
    path.write_bytes(data)
    try:
        recording = read(str(path))
    except traceql.TraceError:
        return
    assert recording.meta.damage or not is_cut
    if dice.random() < 0.1:  # analysis takes most of the time
        result = traceql.inspect(path, cache=False)
        assert min(result.traces[0].steps.breakdown_ns.values()) >= 0
        assert repr(result)


def run(seeds, directory):
    """The seeds that failed, each with its error."""
    story = stories.job_rank(1, 2, late_rank=1, steps=3)
    originals = [story.write(directory / name).read_bytes() for name in ("a.json", "a.json.gz", "a.sqlite")]
    failures = []
    for seed in seeds:
        dice = random.Random(seed)
        try:
            with mock.patch.object(chunks, "CHUNK_BYTES", dice.choice([1, 40, 300, 1 << 20])):
                (damaged if seed % 2 else against_the_standard_parser)(dice, directory / "case", originals)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            failures.append((seed, repr(error)[:300]))
            print(*failures[-1], flush=True)
    return failures


if __name__ == "__main__":
    cases, first = (int(number) for number in (*sys.argv[1:], *("100000", "0")[len(sys.argv) - 1 :]))
    with tempfile.TemporaryDirectory() as scratch:
        failed = run(range(first, first + cases), Path(scratch))
    print(f"{cases:,} cases, {len(failed)} failed")
    sys.exit(bool(failed))

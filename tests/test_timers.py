"""Timing blocks as a generation client does, with no trainer."""

import asyncio
import inspect
import json
import time
from pathlib import Path

import pytest

import traceql
from traceql import plots
from traceql.capture import JsonLinesSink, ProfilingContext


def lines(path="timers.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def timed(name, path="timers.jsonl", **options):
    return ProfilingContext(name, sinks=[JsonLinesSink(path)], **options)


async def serve(path, number, seconds=0.02):
    async with timed("request", path, request=number):
        with timed("queue", path):
            await asyncio.sleep(0.001)
        with timed("decode", path):
            await asyncio.sleep(seconds)


def test_requests_that_run_together_count_their_time_once():
    async def run():
        for number in range(16):
            await serve("serial.jsonl", number)
        await asyncio.gather(*(serve("together.jsonl", number) for number in range(16)))

    asyncio.run(run())
    result = traceql.compare("serial.jsonl", "together.jsonl")
    assert (result.verdict, result.speedup > 2) == ("faster", True)


def test_the_slowest_request_is_found():
    async def run():
        await asyncio.gather(*(serve("timers.jsonl", number, 0.5 if number == 3 else 0.01) for number in range(6)))

    asyncio.run(run())
    result = traceql.inspect("timers.jsonl")
    assert result.table("requests")["request", "blocks", "slowest_block"].row(0) == ("3", 3, "decode")
    assert all(word in repr(result) for word in ("calls", "median", "p99"))
    assert list(plots.waterfall(result).layout.yaxis.ticktext) == ["request", "queue", "decode"]


def test_a_generator_is_timed_whole_and_keeps_its_blocks_to_itself():
    @timed("stream", request="a")
    def stream():
        with timed("prefill"):
            time.sleep(0.02)
        echo = yield 1
        time.sleep(0.05)
        yield echo
        return "done"

    items = stream()
    assert (inspect.isgeneratorfunction(stream), next(items)) == (True, 1)
    with timed("consumer"):
        pass
    assert items.send(7) == 7
    with pytest.raises(StopIteration, match="done"):
        next(items)
    prefill, consumer, whole = lines()
    assert (prefill["within"], prefill["request"], consumer["within"], "request" in consumer) == (
        "stream",
        "a",
        None,
        False,
    )
    assert 0.02 <= whole["first_item_seconds"] <= whole["seconds"] - 0.05


def test_an_async_generator_that_is_closed_early():
    cleaned = []

    @timed("stream")
    async def stream():
        try:
            while True:
                await asyncio.sleep(0.02)
                yield 1
        finally:
            cleaned.append(True)

    async def run():
        items = stream()
        assert [await anext(items), await anext(items)] == [1, 1]
        await items.aclose()

    asyncio.run(run())
    (whole,) = lines()
    assert (cleaned, 0.019 <= whole["first_item_seconds"] <= whole["seconds"] - 0.019) == ([True], True)


def test_chosen_ranks_get_a_file_each(monkeypatch):
    seen = []
    for rank in "0123":
        monkeypatch.setenv("RANK", rank)
        with ProfilingContext(
            "x", 0, [JsonLinesSink("timers.jsonl", ranks="1-2"), lambda *_, rank=rank: seen.append(rank)], ranks=3
        ):
            pass
    assert (sorted(path.name for path in Path().iterdir()), seen) == (
        ["timers.rank1.jsonl", "timers.rank2.jsonl"],
        ["3"],
    )
    assert [trace.rank for trace in traceql.inspect(sorted(Path().iterdir())).traces] == [1, 2]

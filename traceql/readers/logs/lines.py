"""A log's timing lines, freed of colours and prefixes, and the passes that a dialect makes of them."""

import re
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from traceql.model.errors import TraceError
from traceql.readers.limits import MAX_EVENT_BYTES
from traceql.readers.source import Source

NUMBER = r"(?:np\.float\d+\(|tensor\()?(\d{1,8}(?:\.\d*)?(?:[eE]-\d+|[eE]\+?0?\d(?!\d))?)(?![\d.eE])"
LONGEST_SECONDS = 1e8
_KEYWORD = re.compile(
    rb'perf \d|Timer |timing_s/|iter = |Profiling started|It took |profiling/Time taken|"seconds"|step_time'
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_EMITTER = re.compile(r"\([\w.: -]{0,80}pid=\d+[^)]{0,80}\)")
_FOLDED = re.compile(r"\[repeated \d+x across cluster\].*")
_LONGEST_LINE = 1 << 16


class Line(NamedTuple):
    text: str
    emitter: str  # Ray's and vLLM's prefixes: which process wrote it
    folded: bool  # Ray's late stand-in for other workers' copies of a line that it has already printed


class Timer(NamedTuple):
    name: str
    seconds: float
    within: str | None = None


@dataclass
class Pass:
    number: int | None
    timers: list[Timer] = field(default_factory=list)
    last_line: int = 0

    def seconds(self, *names: str) -> float:
        return sum(timer.seconds for timer in self.timers if timer.name in names)

    def close(self, seconds: float) -> None:
        """Record the whole step's length."""
        self.timers = [Timer("step", seconds), *(timer for timer in self.timers if timer.name not in ("step", "idle"))]


@dataclass
class Log:
    passes: list[Pass]
    frameworks: list[str] = field(default_factory=list)
    window_spent_at: int | None = None


def relevant_lines(source: Source) -> list[Line]:
    is_csv = (
        b"profiling/Time taken" in (header := source.head.partition(b"\n")[0]) and b"{" not in header and b"," in header
    )
    lines, unfinished = [], b""
    for block in chain(source.blocks, [b"\n"]):
        *whole, unfinished = (unfinished + block).replace(b"\r", b"\n").split(b"\n")
        if len(unfinished) > MAX_EVENT_BYTES:
            raise TraceError(f"It has a line of over {MAX_EVENT_BYTES >> 20} MiB, so it is no log; pass a trace.")
        lines += [_cleaned(raw) for raw in whole if (is_csv and raw) or _KEYWORD.search(raw)]
    return lines


def _cleaned(raw: bytes) -> Line:
    text = _COLOUR.sub("", raw[:_LONGEST_LINE].decode(errors="replace"))
    text, folds = _FOLDED.subn("", text)
    return Line(_EMITTER.sub("", text).strip(), "".join(_EMITTER.findall(text)), folds > 0)

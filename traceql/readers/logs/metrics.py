"""Trainers' logs: named timers, grouped by step."""

import csv
import json
import re
from collections.abc import Iterable, Iterator

from traceql.model.errors import TraceError
from traceql.readers.logs.lines import LONGEST_SECONDS, NUMBER, Line, Log, Pass, Timer
from traceql.model.version import JSON_LINES_VERSION
from traceql.model.wording import valid_unicode

_TRL_PREFIX = "profiling/Time taken: "
_TRL_OUTER = (r"\.training_step$", r"\.(_prepare_inputs|compute_loss)$", r"\.(_generate_and_score\w+|compute_loss)$")
_WHOLE_STEP = r"(?i)^(?!.*(optim|schedul))(.*\.)?(train(ing)?_)?(step|iteration)$"


def _numbered(found: Iterable[tuple[int, int, list[Timer]]]) -> list[Pass]:
    """Passes from (line, step number, timers). A repeated timer is another worker's copy, and is dropped."""
    passes: list[Pass] = []
    for index, number, timers in found:
        current = next((one for one in passes[-2:] if one.number == number), None)
        if current is None:
            passes.append(current := Pass(number))
        known = {timer.name for timer in current.timers}
        current.timers += [timer for timer in timers if timer.name not in known]
        current.last_line = index
    return passes


def _step_lines(lines: list[Line], number: str, timer: str) -> Iterator[tuple[int, int, list[Timer]]]:
    for index, line in enumerate(lines):
        if step := re.search(number, line.text):
            yield index, int(step[1]), [Timer(name, float(value)) for name, value in re.findall(timer, line.text)]


def _closed(passes: list[Pass], *lengths: tuple[str, ...]) -> list[Pass]:
    """The passes that have all timers of one of `lengths`, whose sum is the step."""
    whole = []
    for one in passes:
        names = {timer.name for timer in one.timers}
        if parts := next((parts for parts in lengths if names.issuperset(parts)), None):
            one.close(one.seconds(*parts))
            whole.append(one)
    return whole


def slime_perf(lines: list[Line]) -> Log:
    found = _step_lines(lines, r"\bperf (\d{1,9}): ?\{", rf"""perf/(\w+)_time['"]: {NUMBER}(?=\)?[,}}])""")
    return Log(_closed(_numbered(found), ("step",), ("train_wait", "train")), ["slime/vime"])


def verl(lines: list[Line]) -> Log:
    found = _step_lines(lines, r"\bstep:(\d{1,9}) - ", rf"timing_s/([\w/]+):{NUMBER}")
    return Log(_closed(_numbered(found), ("step",)), ["verl"])


def slime_timers(lines: list[Line]) -> Log:
    """`Timer` lines alone. A step is `train_wait` and then `train`."""
    passes, running = [Pass(0)], list[str]()
    for index, line in enumerate(lines):
        match = re.search(rf"\bTimer (\w+) (?:start|end \(elapsed: {NUMBER}s\))", line.text)
        if match is None or line.folded:
            continue
        running = [name for name in running if name != match[1]]
        if match[2] is None:
            running.append(match[1])
            continue
        passes[-1].timers.append(Timer(match[1], float(match[2]), running[-1] if running else None))
        passes[-1].last_line = index
        if match[1] == "train":
            passes.append(Pass(len(passes)))
    stepless = [one for one in passes if one.timers]  # phases without a step length still tell something
    return Log(_closed(passes, ("train_wait", "train"), ("train",)) or stepless, ["slime/vime"])


def _grouped(found: Iterable[tuple[int, int | None, Timer]]) -> list[Pass]:
    """By step number; without numbers, a step ends where its first timer comes round again."""
    passes: list[Pass] = []
    by_number: dict[int, Pass] = {}
    for index, number, timer in found:
        if number is not None:
            if number not in by_number or number < (passes[-1].number or 0) - 1:  # or a second run was appended
                by_number = by_number if number not in by_number else {}
                passes.append(by_number.setdefault(number, Pass(number)))
            current = by_number[number]
        else:
            if not passes or passes[-1].number is not None or passes[-1].timers[0].name == timer.name:
                passes.append(Pass(None))
            current = passes[-1]
        current.timers.append(timer)
        current.last_line = index
    return [one for one in passes if one.number is not None] or passes  # then unnumbered timers are set-up


def profiling_context(lines: list[Line]) -> Log:
    passes = _grouped(_json_timers(lines))
    for one in passes:
        outer = [timer for timer in one.timers if timer.within is None]
        whole = [timer for timer in outer if re.search(_WHOLE_STEP, timer.name)]
        one.close(sum(timer.seconds for timer in whole or outer))
    return Log(passes)


def _json_timers(lines: list[Line]) -> Iterator[tuple[int, int | None, Timer]]:
    for index, line in enumerate(lines):
        try:
            record = json.loads(line.text) if line.text.startswith("{") else {}
            name, seconds = valid_unicode(record["name"]), float(record["seconds"])
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            continue
        if record.get("version", JSON_LINES_VERSION) != JSON_LINES_VERSION:
            raise TraceError("Its timers are in a newer format than this traceql reads; upgrade traceql.")
        step, within = record.get("step"), record.get("within")
        if 0 <= seconds < LONGEST_SECONDS:
            number = step if isinstance(step, int) and abs(step) < 2**62 else None
            yield index, number, Timer(name, seconds, valid_unicode(within) if isinstance(within, str) else None)


def trl(lines: list[Line]) -> Log:
    passes = _grouped(_trl_timers(_csv_as_text(lines)))
    if not any(timer.name != "step_time" for one in passes for timer in one.timers):
        return Log([])
    for one in passes:
        outer = ([t for t in one.timers if re.search(pattern, t.name)] for pattern in ("^step_time$", *_TRL_OUTER))
        one.close(sum(timer.seconds for timer in next(filter(None, outer), one.timers)))
        sync = next((t.name for t in one.timers if re.search(r"sync_weights$|_move_model_to_vllm$", t.name)), None)
        one.timers = [t._replace(within=sync) if t.name.endswith("wake_up") else t for t in one.timers]
    return Log(passes, ["TRL"])


def _trl_timers(texts: list[str]) -> Iterator[tuple[int, int | None, Timer]]:
    key = rf"""(?:{_TRL_PREFIX}([\w.]+)|\b(step_time))['"]?\s*[:=,]?\s*['"]?{NUMBER}"""
    for index, text in enumerate(texts):
        steps = (re.search(rf"""{name}['"]?\s*[:=]\s*(\d{{1,9}})""", text) for name in ("global_step", r"(?i)\bstep"))
        step = next(filter(None, steps), None)
        for name, plain, value in re.findall(key, text):
            yield index, int(step[1]) if step else None, Timer(name or plain, float(value))


def _csv_as_text(lines: list[Line]) -> list[str]:
    """wandb exports a table; `column: value` pairs read like any other line."""
    texts = [line.text for line in lines]
    if not texts or _TRL_PREFIX not in texts[0] or re.search(rf"\{{|[:=] ?{NUMBER}", texts[0]):
        return texts
    try:
        header, *rows = csv.reader(texts)
    except csv.Error:
        return texts
    columns = [(index, name) for index, name in enumerate(header) if not name.endswith(("__MIN", "__MAX"))]
    return ["", *(", ".join(f"{name}: {row[i]}" for i, name in columns if i < len(row) and row[i]) for row in rows)]

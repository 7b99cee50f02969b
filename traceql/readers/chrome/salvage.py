"""Read events one at a time from text that is not valid JSON, repairing what can be repaired without guessing."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any

import msgspec

from traceql.errors import TraceError
from traceql.readers.chrome.events import Args, Event
from traceql.readers.limits import MAX_NESTING

_KEY = r'"(?:ph|cat|name|pid|tid|ts|dur|args|id|bp|s|cname|tts)"\s*:'
_AFTER_EVENTS = r'\]\s*(?:,\s*"[\w .-]+"\s*:|\}?\s*\Z)'
_SEPARATOR = re.compile(r"[\s,]*")
_ARRAY_END = re.compile(r'\]\s*(?:,\s*(?:"|\Z)|\}|\Z)')
_EVENT_END = re.compile(rf"\}}(?=\s*+(?:,?\s*+\{{\s*{_KEY}|,?\s*{_AFTER_EVENTS}|,?\s*\Z))")
_EVENT_START = re.compile(rf"\{{\s*{_KEY}")
_NAME = re.compile(rf'"name"\s*:\s*"(.*?)"(?=\s*(?:,\s*{_KEY}|\}}\Z))', re.DOTALL)
_ARGS = re.compile(rf'"args"\s*:\s*\{{(.*)\}}(?=\s*(?:,\s*{_KEY}|\}}\Z))', re.DOTALL)
_SIMPLE_ARG = re.compile(r'"[\w ]+"\s*:\s*(?:-?\d+|"[^"\\]*"|\[[\d\s,]*\])(?=\s*(?:,|\Z))')
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_NOT_A_NUMBER = re.compile(r'("(?:ts|dur)"\s*:\s*)-?(?:nan|inf)\b', re.IGNORECASE)

_strict = msgspec.json.Decoder(Event).decode
lenient = json.JSONDecoder(strict=False, parse_float=str, parse_constant=str)


@dataclass
class Salvaged:
    """`rest` is an event that may go on in the next chunk or, if `array_ended`, the text after the array."""

    events: list[Event] = field(default_factory=list)
    lost_events: int = 0
    lost_bytes: int = 0
    rest: str = ""
    array_ended: bool = False


def salvage(text: str, *, final: bool) -> Salvaged:
    result, position = Salvaged(), 0
    while (position := _skip_separators(text, position)) < len(text):
        if _ARRAY_END.match(text, position):
            result.rest, result.array_ended = text[position + 1 :], True
            break
        first_end = _EVENT_END.search(text, position)
        if first_end is None and not final:
            result.rest = text[position:]
            break
        if found := _event_at(text, position, first_end.end() if first_end else len(text)):
            event, position = found
            result.events.append(event)
            continue
        following = _EVENT_START.search(text, position + 1)
        if not final and len(list(islice(_EVENT_END.finditer(text, position), 4))) < 4:
            result.rest = text[position:]  # it may only be unfinished
            break
        resume = _resume_at(text, position, first_end, following)
        if resume == len(text):
            result.rest = text[position:]
            break
        result.lost_events += 1
        result.lost_bytes += resume - position
        position = resume
    return result


def _skip_separators(text: str, position: int) -> int:
    separators = _SEPARATOR.match(text, position)
    return separators.end() if separators else position


def _resume_at(text: str, position: int, end: re.Match[str] | None, following: re.Match[str] | None) -> int:
    """After a broken event: the next one's start, so that damage to the closing brace does not cost its neighbour."""
    limit = end.end() if end else len(text)
    while following and following.start() < limit:
        if not text[position : following.start()].rstrip().endswith(":"):  # else it opens `args`
            return following.start()
        following = _EVENT_START.search(text, following.end())
    return limit


def _event_at(text: str, start: int, likely_end: int) -> tuple[Event, int] | None:
    if text[start] != "{":
        return None
    try:
        return _strict(text[start:likely_end]), likely_end
    except (ValueError, msgspec.DecodeError, RecursionError):
        if nesting(text[start:likely_end]) > MAX_NESTING:
            raise TraceError(
                f"It nests more than {MAX_NESTING} levels deep, which no real trace does; record it again."
            ) from None
    ends = [likely_end, *(match.end() for match in islice(_EVENT_END.finditer(text, likely_end), 3))]
    for attempt, end in _attempts(text, start, ends):
        try:
            fields, length = lenient.raw_decode(attempt)
        except (ValueError, RecursionError):
            continue
        if end is None or length == len(attempt):
            return _from_fields(fields), end or start + length
    return None


def _attempts(text: str, start: int, ends: list[int]) -> Iterator[tuple[str, int | None]]:
    """Readings of the event, the least altered first, each with where it ends (None: wherever the parser stops)."""
    yield text[start : ends[0]], ends[0]
    for end in ends:
        event = _NOT_A_NUMBER.sub(r"\1null", text[start:end])
        if event.count('"ph"') > 1 and event.count('"ts"') > 1:
            break  # it would swallow a neighbour
        for repaired in (event, _with_plain_args(event)):
            yield repaired, end
            yield _NAME.sub(lambda name: '"name":' + json.dumps(name[1]), repaired, count=1), end
    yield text[start:], None  # valid after all, with text or objects inside that look like events


def _with_plain_args(event: str) -> str:
    """Keep only the well-formed numbers and words among the arguments."""
    return _ARGS.sub(lambda args: '"args":{' + ",".join(_SIMPLE_ARG.findall(args[1])) + "}", event, count=1)


def _from_fields(fields: dict[str, Any]) -> Event:
    def text(key: str) -> str:
        return "" if fields.get(key) is None else str(fields[key])

    def number(key: str) -> msgspec.Raw:
        return msgspec.Raw(re.sub(r"[^\w.+-]", "?", text(key).strip()).encode(errors="replace"))

    args = fields.get("args")
    known = {spec.name: args.get(spec.encode_name) for spec in _ARG_FIELDS} if isinstance(args, dict) else {}
    tracks = (text("pid") or None, text("tid") or None)
    return Event(text("ph"), text("cat"), text("name"), *tracks, number("ts"), number("dur"), Args(**known))


_ARG_FIELDS = msgspec.structs.fields(Args)


def _depths(text: str) -> Iterator[int]:
    brackets = re.finditer(r"[\[\]{}]", _STRING.sub("", text))
    return accumulate(1 if bracket[0] in "[{" else -1 for bracket in brackets)


def nesting(text: str) -> int:
    """The deepest level, or the first one past the limit."""
    deepest = 0
    for depth in _depths(text) if len(text) > MAX_NESTING else ():
        deepest = max(deepest, depth)
        if deepest > MAX_NESTING:
            break
    return deepest


def open_brackets(text: str) -> int:
    return [0, *_depths(text)][-1]

"""Read events one at a time from text that is not valid JSON, repairing what can be repaired without guessing."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import msgspec

from traceql.model.errors import TraceError
from traceql.readers.chrome.events import Events
from traceql.readers.limits import MAX_NESTING

_KEY = r'"(?:ph|cat|name|pid|tid|ts|dur|args|id|bp|s|cname|tts)"\s*:'
_AFTER_EVENTS = r'\]\s*(?:,\s*"[\w .-]+"\s*:|,?\s*\}?\s*\Z)'
_SEPARATOR = re.compile(r"[\s,]*")
_ARRAY_END = re.compile(r'\]\s*(?:,\s*(?:["}]|\Z)|\}|\Z)')
_EVENT_END = re.compile(rf"\}}(?=\s*+(?:,?\s*+\{{\s*{_KEY}|,?\s*{_AFTER_EVENTS}|,?\s*\Z))")
_MAY_FOLLOW = re.compile(r'[\s,]*(?:\{\s*["}]|\]|\Z)')
_EVENT_START = re.compile(rf"\{{\s*{_KEY}")
_NAME = re.compile(rf'"name"\s*:\s*"(.*?)"(?=\s*(?:,\s*{_KEY}|\}}\Z))', re.DOTALL)
_ARGS = re.compile(rf'"args"\s*:\s*\{{(.*)\}}(?=\s*(?:,\s*{_KEY}|\}}\Z))', re.DOTALL)
_SIMPLE_ARG = re.compile(r'"[\w ]+"\s*:\s*(?:-?\d+|"[^"\\]*"|\[[\d\s,]*\])(?=\s*(?:,|\Z))')
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_NOT_A_NUMBER = re.compile(r'("(?:ts|dur)"\s*:\s*)-?(?:nan|inf)\b', re.IGNORECASE)

_TRAILING_COMMA = re.compile(r",\s*\}\Z")

_LOOKAHEAD = 4096
_LONGEST_TOKEN = 10  # -Infinity, cut in two
lenient = json.JSONDecoder(strict=False, parse_float=str, parse_constant=str)


@dataclass
class Salvaged:
    """`rest` is an event that may go on in the next chunk or, if `array_ended`, the text after the array."""

    events: list[Any] = field(default_factory=list)
    lost_events: int = 0
    lost_bytes: int = 0
    rest: str = ""
    array_ended: bool = False


def salvage(text: str, events: Events, *, final: bool) -> Salvaged:
    result, position, likely_end = Salvaged(), 0, 0
    while (position := _skip_separators(text, position)) < len(text):
        if _ARRAY_END.match(text, position):
            result.rest, result.array_ended = text[position + 1 :], True
            return result
        if likely_end <= position:
            end = _EVENT_END.search(text, position)
            likely_end = end.end() if end else len(text)
        try:
            found = _valid_event(text, position, likely_end, events)
        except EOFError:
            found = None
            if not final:
                break
        if not found and not final and len(text) - likely_end < _LOOKAHEAD:
            break  # a repair must see what follows
        if found := found or _repaired_event(text, position, likely_end, events):
            event, position = found
            result.events.append(event)
        elif (resume := _resume_at(text, position, likely_end)) < len(text):
            result.lost_events += 1
            result.lost_bytes += resume - position
            position = resume
        else:
            break
    result.rest = text[position:]
    return result


def _skip_separators(text: str, position: int) -> int:
    separators = _SEPARATOR.match(text, position)
    return separators.end() if separators else position


def _resume_at(text: str, position: int, likely_end: int) -> int:
    """After a broken event: the next one's start, so that damage to the closing brace does not cost its neighbour."""
    for following in _EVENT_START.finditer(text, position + 1, likely_end):
        if not text[position : following.start()][-16:].rstrip().endswith(":"):  # else it opens `args`
            return following.start()
    return likely_end


def _valid_event(text: str, start: int, likely_end: int, events: Events) -> tuple[Any, int] | None:
    """The event as it stands, and its end. Raises EOFError if it is sound as far as the text goes."""
    if text[start] != "{":
        return None
    if likely_end - start < _LOOKAHEAD:
        with suppress(ValueError, msgspec.DecodeError, RecursionError):
            return events.decode_one(text[start:likely_end]), likely_end
    for stop in (start + _LOOKAHEAD, likely_end + _LOOKAHEAD, len(text)):  # short slices keep it fast
        piece = text[start:stop]
        try:
            fields, length = lenient.raw_decode(piece)
        except json.JSONDecodeError as error:
            if not error.msg.startswith("Unterminated") and error.pos < len(piece) - _LONGEST_TOKEN:
                return None
        except ValueError:
            return None
        except RecursionError:
            raise TraceError(
                f"It nests more than {MAX_NESTING} levels deep, which no real trace does; record it again."
            ) from None
        else:
            # An unescaped `"}` in a name ends the event early, and validly; what follows gives it away.
            ends_early = "ts" not in fields and not _MAY_FOLLOW.match(text, start + length)
            return None if ends_early else (_from_fields(fields, events), start + length)
    raise EOFError


def _repaired_event(text: str, start: int, likely_end: int, events: Events) -> tuple[Any, int] | None:
    """The least altered reading that is valid, and its end."""
    later_ends = islice(_EVENT_END.finditer(text, likely_end), 3)
    for end in (likely_end, *(match.end() for match in later_ends)) if text[start] == "{" else ():
        event = _TRAILING_COMMA.sub("}", _NOT_A_NUMBER.sub(r"\1null", text[start:end]))
        if event.count('"ph"') > 1 and event.count('"ts"') > 1:
            break  # it would swallow a neighbour
        for attempt in (
            event,
            _with_escaped_name(event),
            _with_plain_args(event),
            _with_escaped_name(_with_plain_args(event)),
        ):
            with suppress(ValueError, RecursionError):
                return _from_fields(lenient.decode(attempt), events), end
    return None


def _with_escaped_name(event: str) -> str:
    return _rewritten(event, "name", _NAME, json.dumps)


def _with_plain_args(event: str) -> str:
    """Keep only the well-formed numbers and words among the arguments."""
    return _rewritten(event, "args", _ARGS, lambda args: "{" + ",".join(_SIMPLE_ARG.findall(args)) + "}")


def _rewritten(event: str, key: str, field: re.Pattern[str], mend: Callable[[str], str]) -> str:
    match = field.match(event, max(event.find(f'"{key}"'), 0))  # a search could take quadratic time
    return f'{event[: match.start()]}"{key}":{mend(match[1])}{event[match.end() :]}' if match else event


def _from_fields(fields: dict[str, Any], events: Events) -> Any:
    def text(key: str) -> str:
        return "" if fields.get(key) is None else str(fields[key])

    def raw(value: Any) -> msgspec.Raw:
        return msgspec.Raw(b"" if value is None else json.dumps(value).encode())

    args = fields["args"] if isinstance(fields.get("args"), dict) else {}
    return events.event_type(
        **{key: text(key) for key in ("ph", "cat", "name")},
        **{key: text(key) or None for key in ("pid", "tid")},
        **{key: raw(fields.get(key)) for key in ("ts", "dur", "id")},
        args=events.args_type(**{attribute: raw(args.get(key)) for key, attribute in events.attributes.items()}),
    )


def open_brackets(text: str) -> int:
    structure = _STRING.sub("", text)
    return sum(map(structure.count, "[{")) - sum(map(structure.count, "]}"))

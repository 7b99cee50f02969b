"""Events to lines of text. This runs in worker processes too, so it does without Polars.

Values pass through as the JSON text that they are, between separators that valid JSON cannot hold. What many events
share (kind, name and track) is their *route*: it is written once for each chunk, and a line has only its number.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from hashlib import blake2b
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from traceql.model.wording import valid_unicode
from traceql.readers.chrome.fields import Decoding
from traceql.system.tuning import reuse_freed_blocks
from traceql.vocabulary import categories
from traceql.vocabulary.host import ANNOTATION

ROUTES_BREAK, SECTION_BREAK, LINE_BREAK, FIELD_BREAK = b"\x1c", b"\x1d", b"\x1e", b"\x1f"
ROUTE = ("kind", "phase", "name", "pid", "tid", "rank", "route")
LINE_START = ("route", "ts", "dur")  # a flow has its id in place of `dur`
BOUNDARY = re.compile(rb"\}\s*,(?=\s*\{)")  # what looks like the end of an event

_RUN_BYTES = 1 << 17  # decoded at once: the objects of so many fit in a core's cache
_CHUNK_OBJECTS_BYTES = 8 << 20  # unless the allocator keeps so much, each chunk's pages fault anew
_NOTHING = Raw(b"")
_SECTION_OF = dict.fromkeys(("kernels", "copies", "memsets", "graphs"), "gpu") | {"counters": "python"}
_is_annotation = re.compile(ANNOTATION).search
Route = tuple[int, bytes, Callable[[Any], Any] | None, bool, bytes]


class _Section(NamedTuple):
    routes: list[bytes]
    fields: list[bytes | Raw]  # of the present run
    lines: list[bytes]


class Events:
    """Decodes the fields of one `Decoding`."""

    def __init__(self, decoding: Decoding) -> None:
        keys = dict.fromkeys(field.key for _, fields in decoding.sections for field in fields)
        self.attributes = {key: f"field_{index}" for index, key in enumerate(keys)}
        renamed = {attribute: key for key, attribute in self.attributes.items()}
        self.args_type = msgspec.defstruct("Args", [(a, Raw, _NOTHING) for a in renamed], rename=renamed, gc=False)
        optional_args: Any = self.args_type | None
        track: Any = int | str | None
        self.event_type = msgspec.defstruct(
            "Event",
            [
                *((name, str, "") for name in ("ph", "cat", "name")),
                *((name, track, None) for name in ("pid", "tid")),
                # Times are kept as text: epoch microseconds with decimals do not fit a float.
                *((name, Raw, _NOTHING) for name in ("ts", "dur", "id")),
                ("args", optional_args, None),
            ],
            gc=False,
        )
        self.decode_one = msgspec.json.Decoder(self.event_type).decode
        self._decode_many = msgspec.json.Decoder(list[self.event_type]).decode  # type: ignore[name-defined]
        self._sections = {
            name: (index, attrgetter(*(self.attributes[f.key] for f in fields)) if fields else None, len(fields) == 1)
            for index, (name, fields) in enumerate(decoding.sections)
        }
        self._route = lru_cache(maxsize=1 << 15)(self._find_route)

    def decode_chunk(self, chunk: bytes) -> bytes | None:
        """The lines of a run of whole events, or None if it is anything else."""
        reuse_freed_blocks(_CHUNK_OBJECTS_BYTES)
        try:
            return self.to_lines(self._runs(chunk.rstrip(b", \t\r\n")))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None

    def _runs(self, chunk: bytes) -> Iterator[list[Any]]:
        start, text = 0, memoryview(chunk)
        with suppress(msgspec.DecodeError):  # the cut was inside an event
            while boundary := BOUNDARY.search(chunk, start + _RUN_BYTES):
                yield self._decode_many(b"".join((b"[", text[start : boundary.start() + 1], b"]")))
                start = boundary.end()
        yield self._decode_many(b"".join((b"[", text[start:], b"]")))

    def to_lines(self, runs: Iterable[list[Any]]) -> bytes:
        sections = [_Section([], [], []) for _ in self._sections]
        met: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        no_args = self.args_type()
        for events in runs:
            for event in events:
                if event.cat == "ac2g":  # a third of all events, and the correlation says the same
                    continue
                key = (event.ph, event.cat, event.name, event.pid, event.tid)
                try:
                    fields, start, values, is_single = met[key]
                except KeyError:
                    if (route := self._route(*key)) is None:
                        continue
                    index, start, values, is_single, text = route
                    sections[index].routes.append(text)
                    met[key] = (fields := sections[index].fields, start, values, is_single)
                fields += (start, event.ts, event.dur or event.id)
                if is_single:
                    fields.append(values(event.args or no_args))
                elif values:
                    fields += values(event.args or no_args)
            for section in sections:
                section.lines.append(FIELD_BREAK.join(section.fields))
                section.fields.clear()
        return SECTION_BREAK.join(b"".join((*section.routes, ROUTES_BREAK, *section.lines)) for section in sections)

    def _find_route(
        self, phase: str, category: str, name: str, pid: int | str | None, tid: int | str | None
    ) -> Route | None:
        section, kind = ("events", category) if "events" in self._sections else _classify(phase, category, name, pid)
        if section not in self._sections:
            return None
        rank, process = _split_rank(pid)
        texts = map(_escaped, (kind, phase, name))
        index, values, is_single = self._sections[section]
        text = FIELD_BREAK.join((*texts, _track(process), _track(tid), rank, b""))
        number = b"%d" % int.from_bytes(blake2b(text, digest_size=7).digest())  # the same in every worker
        return index, LINE_BREAK + number, values, is_single, LINE_BREAK + text + number


events_for = cache(Events)


def _classify(phase: str, category: str, name: str, pid: int | str | None) -> tuple[str | None, str]:
    """An event's section, and its kind within that."""
    if phase not in ("X", "B", "E"):
        is_link = category == "fwdbwd" or category == "forward_backward"
        return ("memory", "memory") if name == "[memory]" else ("flows" if is_link else None, "flows")
    kind = "kernels" if pid == "CUDA functions" else categories.kind_of(category, name)
    if kind == "operator" and _is_annotation(name):
        kind = "ranges"
    if kind is None:
        return "other" if phase == "X" else "halves", f"?{category}"
    return _SECTION_OF.get(kind, kind) if phase == "X" else "halves", kind


def has_kernel(lines: bytes) -> bool:
    return LINE_BREAK + b"kernels" + FIELD_BREAK in lines


def _escaped(text: str) -> bytes:
    """JSON's escapes keep the separators out of a name."""
    return msgspec.json.encode(valid_unicode(text))[1:-1]


@lru_cache(maxsize=4096)
def _split_rank(pid: int | str | None) -> tuple[bytes, int | str | None]:
    """Tools that merge ranks into one file write the rank into the pid."""
    for pattern in categories.MERGED_PIDS if isinstance(pid, str) else ():
        if found := re.fullmatch(pattern, str(pid)):
            return _escaped(found["rank"]), found["pid"]
    return b"", pid


@lru_cache(maxsize=4096)
def _track(label: int | str | None) -> bytes:
    """A pid or tid as a number. Labels without one get a stable negative number."""
    if label is None:
        return b"0"
    number = re.fullmatch(r"(?:stream |thread )?(-?\d{1,18})(?:\.0)?", str(label))
    return number[1].encode() if number else b"-%d" % zlib.crc32(str(label).encode(errors="replace"))

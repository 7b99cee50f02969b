"""From files, directories and globs to a list of traces.

Every file that is met is taken, or set aside with a reason.
"""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from traceql.model.errors import TraceError, UsageError
from traceql.model.summary import FileError
from traceql.model.wording import printable, valid_unicode
from traceql.readers.identify import format_of, is_export
from traceql.readers.source import STDIN, open_source
from traceql.vocabulary.files import LOG_SUFFIX, NAMED_LIKE_A_TRACE, REPORT_SUFFIXES, TRACE_SUFFIX, lasting_name

PathLike = str | os.PathLike[str]
_COPIED_WITHIN_SECONDS = 0.5  # a report and its export that were copied together get about the same time


@dataclass
class Found:
    paths: list[str] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # by path: what the same trace of another run is called too
    errors: list[FileError] = field(default_factory=list)
    skipped: list[FileError] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)

    @property
    def inputs(self) -> list[str]:
        return [*self.paths, *self.excluded, *(error.path for error in self.errors)]

    def skip(self, path: str, reason: str) -> None:
        self.skipped.append(FileError(valid_unicode(path), reason))


def find_traces(arguments: Iterable[PathLike], exclude: Iterable[str] = ()) -> Found:
    """The traces, and an error for each argument that gave none."""
    found, patterns, given = Found(), list(exclude), [os.fspath(argument) for argument in arguments]
    if not given:
        raise UsageError("No path was given; name a trace, a directory or a glob.")
    taken: dict[str, str] = {}
    roots = []
    for argument in given:
        try:
            matches = _matches(argument, found)
            paths = [path for match in matches for path in (_listing(match, found) if _is_folder(match) else [match])]
        except TraceError as error:
            found.errors.append(FileError(valid_unicode(argument), str(error)))
            continue
        if not paths:
            message = "The directory holds no traces; check where the profiler writes, or name a file (a log too)."
            found.errors.append(FileError(valid_unicode(argument), message))
        roots += [os.path.abspath(match if _is_folder(match) else Path(match).parent) for match in matches]  # noqa: PTH100
        for path in paths:
            if any(fnmatch(f"/{path}/", f"*/{pattern.strip('/')}/*") for pattern in patterns):
                found.excluded.append(path)
                found.skip(path, "It is excluded.")
            else:
                taken.setdefault(os.path.realpath(path), path)
    found.paths = list(taken.values())
    if found.excluded and not found.paths:
        found.errors.append(FileError(valid_unicode(given[-1]), "Every trace is excluded; loosen --exclude."))
    root = os.path.commonpath(roots) if roots else ""
    found.names = {path: valid_unicode(lasting_name(os.path.relpath(path, root))) for path in found.paths}
    return found


def _matches(argument: str, found: Found) -> list[str]:
    if argument == STDIN or os.path.lexists(argument):
        return [argument]
    if os.path.lexists(home := os.path.expanduser(argument)):  # noqa: PTH111
        return [home]
    matches = sorted(glob.glob(home, recursive=True), key=natural_order) if "\0" not in home else []  # noqa: PTH207
    if not matches:
        is_pattern = re.search(r"[*?\[]", argument)
        raise TraceError(
            "No file matches; check the pattern." if is_pattern else "There is no such file; check the path."
        )
    return _newer_of_twins(matches, found)


def _is_folder(path: str) -> bool:
    return path != STDIN and os.path.isdir(path) and not is_export(Path(path))  # noqa: PTH112


def _listing(directory: str, found: Found) -> list[str]:
    reasons: dict[str, str | None] = {}
    families: set[str] = set()  # of names that differ only in their numbers; one trace vouches for the rest
    for path in sorted(_walk(directory, set(), found), key=natural_order):
        reasons[path] = None if _family(path) in families else _why_no_trace(path)
        if reasons[path] is None:
            families.add(_family(path))
    if not families:  # a job that died may have left nothing but logs
        reasons |= {path: None for path in reasons if re.search(LOG_SUFFIX, path) and _tells_of_death(path)}
    paths = []
    for path, reason in reasons.items():
        # Leaving out what was meant to be a trace would hide a failure. Reading it says what is wrong.
        if reason is None or _family(path) in families or re.search(NAMED_LIKE_A_TRACE, Path(path).name):
            paths.append(path)
        else:
            found.skip(path, reason)
    return _newer_of_twins(paths, found)


def _tells_of_death(path: str) -> bool:
    from traceql.readers.logs.endings import ending_in  # only a directory without traces needs these
    from traceql.readers.logs.lines import relevant_lines

    with suppress(TraceError, OSError):
        if Path(path).is_file():
            with open_source(path) as source:
                return ending_in(relevant_lines(source)) is not None
    return False


def _family(path: str) -> str:
    return re.sub(r"\d+", "0", re.sub(r"\.(gz|zstd?)$", "", path))


def _walk(directory: str, seen: set[str], found: Found) -> Iterator[str]:
    seen.add(os.path.realpath(directory))
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.is_symlink())
    except OSError:
        yield directory  # reading it gives the error that the user should see
        return
    for entry in entries:
        if entry.name.startswith("."):
            found.skip(entry.path, "It is hidden.")
        elif not _is_folder(entry.path):
            yield entry.path
        elif (real := os.path.realpath(entry.path)) in seen or any(
            Path(earlier).is_relative_to(real) for earlier in seen
        ):
            found.skip(entry.path, "It links to a directory that is read already, or to one above.")
        else:
            yield from _walk(entry.path, seen, found)


def _why_no_trace(path: str) -> str | None:
    if os.path.isdir(path):  # noqa: PTH112
        return None
    has_suffix = re.search(TRACE_SUFFIX, path)
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        return "It is no regular file."
    try:
        with open_source(path) as source:
            known = format_of(source)
            if known.is_trace(source) or (source.damage and has_suffix):
                return None
            if not known.traits.has_timeline:  # text where JSON should be, such as a crash's last words
                is_json = source.head.lstrip().startswith((b"{", b"[", b"//"))
                return None if has_suffix and not is_json else "It is text; name a log to have it read."
            is_cut = source.opens_as_json and len(source.head) < 32 and not source.is_whole_json
            return None if has_suffix and is_cut else "It holds no trace events."
    except (TraceError, OSError):
        return None if has_suffix or not os.path.exists(path) else "It is no trace."  # noqa: PTH110


def _newer_of_twins(paths: list[str], found: Found) -> list[str]:
    """Of an nsys report and its export, the export, unless the report was recorded after it."""
    present, dropped = set(paths), {}
    for report in (path for path in paths if path.endswith(REPORT_SUFFIXES)):
        if (export := f"{report.rpartition('.')[0]}.sqlite") in present:
            with suppress(OSError):
                if Path(report).stat().st_mtime > Path(export).stat().st_mtime + _COPIED_WITHIN_SECONDS:
                    dropped[export] = "The report beside it is newer."
                else:
                    dropped[report] = "Its export is read instead."
    for path, reason in dropped.items():
        found.skip(path, reason)
    return [path for path in paths if path not in dropped]


def natural_order(path: str) -> list[str]:
    return [piece.zfill(24) if piece.isdigit() else piece for piece in re.split(r"(\d+)", path)]


def failure(error: FileError) -> TraceError:
    raised = TraceError(f"{printable(error.path)}: {error.message}")
    raised.path = error.path
    return raised


def runs_in(arguments: Iterable[PathLike]) -> list[str]:
    """Each argument is a run. A glob, or a directory that is given alone, is the runs in it."""
    runs = []
    for argument in (given := [os.fspath(argument) for argument in arguments]):
        try:
            is_alone = len(given) == 1 and _is_folder(argument)
            runs += _matches(str(Path(glob.escape(argument), "*")) if is_alone else argument, Found())
        except TraceError as error:
            raise failure(FileError(valid_unicode(argument), str(error))) from None
    return runs


def all_traces(arguments: Iterable[PathLike]) -> Found:
    """As `find_traces`, but raising the first error."""
    found = find_traces(arguments)
    if found.errors:
        raise failure(found.errors[0])
    return found


def one_trace(argument: PathLike) -> str:
    paths = all_traces([argument]).paths
    if len(paths) > 1:
        raise UsageError(
            f"{printable(os.fspath(argument))} holds {len(paths):,} traces; name one, such as {printable(paths[0])}."
        )
    return paths[0]

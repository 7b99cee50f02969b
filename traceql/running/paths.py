"""From files, directories and globs to a list of traces."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from traceql.model.errors import TraceError, UsageError
from traceql.readers.identify import REPORT_SUFFIXES, belongs_in_listing, is_export
from traceql.readers.source import STDIN
from traceql.model.summary import FileError
from traceql.model.wording import printable, valid_unicode

PathLike = str | os.PathLike[str]


def find_traces(arguments: Iterable[PathLike], exclude: Iterable[str] = ()) -> tuple[list[str], list[FileError]]:
    """The traces, and an error for each argument that gave none."""
    found: dict[str, str] = {}
    errors, patterns, excluded = [], list(exclude), None

    def wanted(path: str) -> bool:
        return not any(fnmatch(f"/{path}/", f"*/{pattern.strip('/')}/*") for pattern in patterns)

    for argument in [os.fspath(one) for one in arguments]:
        try:
            paths = _expand(argument)
        except TraceError as error:
            errors.append(FileError(valid_unicode(argument), str(error)))
            continue
        excluded = argument
        for path in filter(wanted, paths):
            found.setdefault(os.path.realpath(path), path)
    if excluded is not None and not found:
        errors.append(FileError(valid_unicode(excluded), "Every trace is excluded; loosen --exclude."))
    if not found and not errors:
        raise UsageError("No path was given; name a trace, a directory or a glob.")
    return list(found.values()), errors


def _expand(argument: str) -> list[str]:
    if argument == STDIN or os.path.lexists(argument):
        matches = [argument]
    elif os.path.lexists(home := os.path.expanduser(argument)):  # noqa: PTH111
        matches = [home]
    else:
        matches = sorted(glob.glob(home, recursive=True), key=_natural) if "\0" not in home else []  # noqa: PTH207
        matches = _exports_over_reports(matches)
    if not matches:
        is_pattern = re.search(r"[*?\[]", argument)
        raise TraceError(
            "No file matches; check the pattern." if is_pattern else "There is no such file; check the path."
        )
    paths = [path for match in matches for path in (_listing(match) if _is_folder(match) else [match])]
    if not paths:
        raise TraceError("The directory holds no traces; check where the profiler writes, or name a file (a log too).")
    return paths


def _is_folder(path: str) -> bool:
    return path != STDIN and os.path.isdir(path) and not is_export(Path(path))  # noqa: PTH112


def _listing(directory: str) -> list[str]:
    return _exports_over_reports(sorted(_walk(directory), key=_natural))


def _walk(directory: str) -> Iterator[str]:
    try:
        entries = [entry for entry in os.scandir(directory) if not entry.name.startswith(".")]
    except OSError:
        yield directory  # reading it gives the error that the user should see
        return
    for entry in entries:
        if entry.is_dir():
            if is_export(Path(entry.path)):
                yield entry.path
            elif not entry.is_symlink():
                yield from _walk(entry.path)
        elif (entry.is_file() or not Path(entry.path).exists()) and belongs_in_listing(Path(entry.path)):
            yield entry.path


def _exports_over_reports(paths: list[str]) -> list[str]:
    present = set(paths)
    return [p for p in paths if not (p.endswith(REPORT_SUFFIXES) and f"{p.rpartition('.')[0]}.sqlite" in present)]


def _natural(path: str) -> list[str]:
    return [piece.zfill(24) if piece.isdigit() else piece for piece in re.split(r"(\d+)", path)]


def failure(error: FileError) -> TraceError:
    return TraceError(f"{printable(error.path)}: {error.message}")


def all_traces(arguments: Iterable[PathLike]) -> list[str]:
    """As `find_traces`, but raising the first error."""
    paths, errors = find_traces(arguments)
    if errors:
        raise failure(errors[0])
    return paths


def one_trace(argument: PathLike) -> str:
    paths = all_traces([argument])
    if len(paths) > 1:
        raise UsageError(
            f"{printable(os.fspath(argument))} holds {len(paths):,} traces; name one, such as {printable(paths[0])}."
        )
    return paths[0]


def refuse_overwriting(output: Path, inputs: Iterable[str]) -> None:
    if os.path.realpath(output) in map(os.path.realpath, inputs):
        raise UsageError(
            f"{printable(str(output))} is one of the inputs, which are never changed; choose another output."
        )

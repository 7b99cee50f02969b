"""A recording as a directory of Parquet files: the format of `traceql export`, and of the cache."""

from pathlib import Path

import msgspec
import polars as pl

from traceql.model.errors import TraceError
from traceql.readers.identify import MANIFEST
from traceql.model.recording import Metadata, Recording

FORMAT_VERSION = 1


class _Version(msgspec.Struct):
    format_version: int


class Manifest(_Version):
    meta: Metadata
    rows: dict[str, int]


def read_manifest(directory: Path) -> Manifest:
    try:
        text = (directory / MANIFEST).read_bytes()
        version = msgspec.json.decode(text, type=_Version).format_version
        if version > FORMAT_VERSION:
            raise TraceError(f"It is an export in format {version}, which is newer than this traceql; upgrade traceql.")
        return msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise TraceError(f"Its {MANIFEST} is damaged; export the trace again.") from None


def read_export(path: str) -> Recording:
    manifest, frames = read_manifest(Path(path)), {}
    for name, rows in manifest.rows.items():
        try:
            with (Path(path) / f"{Path(name).name}.parquet").open("rb") as file:  # a path would be read as a glob
                frames[name] = pl.read_parquet(file)
        except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException):
            rows = -1
        if rows < 0 or frames[name].height != rows:
            raise TraceError(f"Its {name}.parquet is missing or damaged; export the trace again.")
    return Recording.of(path, manifest.meta, frames)


def write_export(recording: Recording, frames: dict[str, pl.DataFrame], directory: Path, *, fast: bool = False) -> None:
    """The manifest goes last: a directory without one is no export."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / MANIFEST).unlink(missing_ok=True)
    for name, frame in frames.items():
        with (directory / f"{name}.parquet").open("wb") as file:
            frame.write_parquet(file, compression="lz4" if fast else "zstd", statistics=not fast)
    rows = {name: frames[name].height for name in recording.frames if name in frames}
    manifest = Manifest(FORMAT_VERSION, recording.meta, rows)
    (directory / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))

"""Parse decoded lines into a table for each section."""

import json
from collections.abc import Iterable, Iterator

import polars as pl

from traceql.model.names import renamed
from traceql.model.wording import valid_unicode
from traceql.readers.chrome.events import FIELD_BREAK, LINE_BREAK, LINE_START, SECTION_BREAK
from traceql.readers.chrome.fields import Decoding, Field

BATCH_BYTES = 3 << 20
_TIME = pl.Decimal(38, 3)  # microseconds, held as whole nanoseconds
_START = dict.fromkeys(LINE_START, pl.String()) | {"pid": pl.Int64(), "tid": pl.Int64(), "ts": _TIME, "dur": _TIME}
_TYPES = {"integer": pl.Int64(), "number": pl.Float64(), "text": pl.String(), "json": pl.String()}
_HAVE_IDS = ("flows", "events")


def batches(decoding: Decoding, lines: Iterable[bytes]) -> Iterator[tuple[str, pl.DataFrame]]:
    """Each section's rows, a batch at a time. Text is categorical."""
    pending = [(name, fields, bytearray()) for name, fields in decoding.sections]
    for text in lines:
        for (name, fields, batch), section in zip(pending, text.split(SECTION_BREAK), strict=True):
            batch += section
            if len(batch) > BATCH_BYTES:
                yield name, parse(name, fields, batch)
                batch.clear()
    yield from ((name, parse(name, fields, batch)) for name, fields, batch in pending if batch)


def parse(section: str, fields: tuple[Field, ...], batch: bytes | bytearray) -> pl.DataFrame:
    schema = _START | {field.name: _TYPES[field.kind] for field in fields}
    schema |= {"dur": pl.String()} if section in _HAVE_IDS else {}
    text = FIELD_BREAK.join(name.encode() for name in schema) + batch + LINE_BREAK
    try:
        rows = _read(text, schema)
    except pl.exceptions.PolarsError:  # a number is quoted, or is none
        rows = _read(text, dict.fromkeys(schema, pl.String()))
        rows = rows.with_columns(_number(name, dtype) for name, dtype in schema.items() if dtype != pl.String)
    if section in _HAVE_IDS:
        rows = rows.with_columns(_number("dur", _TIME), id=pl.col("dur").str.strip_chars('"'))
    start, length = (pl.col(column).to_physical().cast(pl.Int64, strict=False) for column in ("ts", "dur"))
    rows = rows.with_columns(
        pl.col("name", "kind").fill_null(""), start_ns=start, end_ns=start + length.clip(-1, 2**61)
    ).drop("ts", "dur")
    rows = rows.with_columns(pl.col(pl.String).exclude("id").cast(pl.Categorical))
    decoded = {field.name: renamed(rows[field.name], _text) for field in fields if field.kind == "text"}
    if b"\\" in batch:
        decoded["name"] = renamed(rows["name"], lambda name: _text(f'"{name}"') if "\\" in name else name)
    return rows.with_columns(**decoded)


def _read(text: bytes, schema: dict[str, pl.DataType]) -> pl.DataFrame:
    return pl.read_csv(
        text,
        separator=FIELD_BREAK.decode(),
        eol_char=LINE_BREAK.decode(),
        quote_char=None,
        schema=schema,
        encoding="utf8-lossy",
        truncate_ragged_lines=True,
    )


def _number(column: str, dtype: pl.DataType) -> pl.Expr:
    text = pl.col(column).str.strip_chars('" ')
    return pl.coalesce(text.cast(dtype, strict=False), text.cast(pl.Float64, strict=False).cast(dtype, strict=False))


def _text(value: str) -> str | None:
    try:
        parsed = json.loads(value, strict=False)
    except (ValueError, RecursionError):
        return None
    return None if parsed is None else valid_unicode(str(parsed))

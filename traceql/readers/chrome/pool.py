"""Decode a large file's chunks on several cores."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from traceql.readers.chrome.chunks import Chunk, decode_message, to_message
from traceql.readers.chrome.layout import Decoder, Document
from traceql.readers.source import expanded_size
from traceql.system.cores import available_cores
from traceql.system.subprocesses import Pool

PARALLEL_FROM_BYTES = 48 << 20
_MOST_WORKERS = 8  # more would wait for the one process that cuts the chunks
_EXTENTS_AHEAD, _BYTES_AHEAD = 64, 16  # chunks under way; only those of a stream take memory while they wait


@contextmanager
def decoder_for(document: Document) -> Iterator[Decoder | None]:
    """None if the file is best decoded in this process."""
    source, decoding = document.source, msgspec.json.encode(document.decoding)
    count = min(available_cores(), _MOST_WORKERS)
    if expanded_size(source.path) < PARALLEL_FROM_BYTES or count < 2:
        yield None
        return
    with Pool(decode_message, count, on_death=decode_message) as pool:

        def decode(chunks: Iterator[Chunk]) -> Iterator[tuple[Chunk, bytes | None]]:
            sent: deque[Chunk] = deque()

            def messages() -> Iterator[bytes]:
                for chunk in chunks:
                    sent.append(chunk)
                    yield to_message(chunk, decoding)

            ahead = _BYTES_AHEAD if source.file_offset is None else _EXTENTS_AHEAD
            return ((sent.popleft(), lines) for lines in pool.map(messages(), ahead))

        yield decode

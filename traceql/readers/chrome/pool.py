"""Decode a large file's chunks on several cores."""

from collections.abc import Iterator
from contextlib import contextmanager

from traceql.cores import available_cores
from traceql.readers.chrome.events import decode_chunk
from traceql.readers.chrome.layout import Decoder, decode_here
from traceql.readers.source import Source, expanded_size
from traceql.subprocesses import Pool

PARALLEL_FROM_BYTES = 48 << 20
_MOST_WORKERS = 8  # more would wait for the one process that cuts the chunks
_CHUNKS_AHEAD = 48


@contextmanager
def decoder_for(source: Source) -> Iterator[Decoder]:
    count = min(available_cores(), _MOST_WORKERS)
    if expanded_size(source.path) < PARALLEL_FROM_BYTES or count < 2:
        yield decode_here
        return
    with Pool(decode_chunk, count, on_death=decode_chunk) as pool:
        yield lambda chunks: pool.map(chunks, _CHUNKS_AHEAD)

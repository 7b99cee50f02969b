"""Chrome trace JSON, as torch.profiler writes it.

`layout` cuts the stream into chunks of whole events; `events` decodes the `fields` of a chunk into lines of text, in a
`pool` if the file is large; `salvage` takes the chunks that are not valid JSON; `lines` parses the text with Polars.
"""

import re
from collections import deque
from itertools import islice
from typing import TYPE_CHECKING

from traceql.model.frames import Wanted
from traceql.model.metadata import Traits
from traceql.readers.chrome.events import has_kernel
from traceql.readers.chrome.fields import decoding_for
from traceql.readers.chrome.layout import Document
from traceql.readers.format import Format
from traceql.readers.source import Source

if TYPE_CHECKING:
    from traceql.model.recording import Recording


def _read(source: Source, wanted: Wanted) -> "Recording":
    from traceql.readers.chrome.pool import decoder_for

    document = Document(source, decoding_for(wanted))
    with decoder_for(document) as decode:
        lines = document.lines(decode)
        first = next(lines)  # sets the workers going while Polars is imported
        from traceql.readers.chrome.frames import build_recording

        return build_recording(document, first, lines)


def _has_kernel(source: Source) -> bool:
    document = Document(source, decoding_for(frozenset()))
    lines = document.lines()
    found = any(map(has_kernel, lines))
    deque(islice(lines, 2), maxlen=0)  # a small file ends here, and then its damage is known
    return found and not document.damage()


def _is_trace(source: Source) -> bool:
    """Or what is left of one."""
    signs = rb'"traceEvents"\s*:|"ph"\s*:\s*"\w"|"(deviceProperties|distributedInfo)"\s*:'
    return bool(re.search(signs, source.head)) or (b'"schemaVersion"' in source.head and not source.is_whole_json)


FORMAT = Format(
    "chrome",
    Traits(
        "Chrome trace",
        options=("record_shapes=True for FLOPs", "with_stack=True for modules and lines"),
        turn_on="add ProfilerActivity.CUDA to activities",
        begin="Call prof.step() every iteration, and run for more than skip_first + wait + warmup steps.",
    ),
    recognises=lambda source: source.opens_as_json,
    read=_read,
    is_last_resort=True,
    is_trace=_is_trace,
    has_kernel=_has_kernel,
)

"""Chrome trace JSON, as torch.profiler writes it.

`layout` cuts the stream into chunks of whole events; `events` decodes a chunk into lines of text, in a `pool` if the
file is large; `salvage` takes the chunks that are not valid JSON; `frames` parses the lines with Polars.
"""

from typing import TYPE_CHECKING

from traceql.readers.chrome.layout import Document
from traceql.readers.source import Source

if TYPE_CHECKING:
    from traceql.model.recording import Recording


def read_chrome(source: Source) -> "Recording":
    from traceql.readers.chrome.pool import decoder_for

    document = Document(source)
    with decoder_for(source) as decode:
        lines = document.lines(decode)
        first = next(lines)  # sets the workers going while Polars is imported
        from traceql.readers.chrome.frames import build_recording

        return build_recording(document, first, lines)

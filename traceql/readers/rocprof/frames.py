"""Processes are named `CPU HIP API`, `COPY` and `GPU<n>`. The file's `otherData` holds the host, and is not read."""

import polars as pl

from traceql.model.recording import Recording
from traceql.readers.chrome.fields import Field
from traceql.readers.chrome.flat import FlatTrace
from traceql.readers.copies import described
from traceql.readers.source import Source
from traceql.vocabulary.host import SUBMISSION

_FIELDS = (
    Field("begin", "BeginNs"),
    Field("finish", "EndNs"),
    Field("queue", "queue-id"),
    Field("gpu", "dev-id"),
    Field("owner", "pid"),
)
NAME, PROCESS = pl.col("name").cast(pl.String), pl.col("process")


def build_recording(source: Source) -> Recording:
    trace = FlatTrace(source, "rocprof", _FIELDS)
    spans = trace.spans.with_columns(device=PROCESS.str.extract(r"^GPU ?(\d{1,9})").cast(pl.Int64))
    calls, on_gpu = (
        spans.filter(PROCESS.str.contains("^CPU H(IP|SA) API")),
        spans.filter(pl.col("device").is_not_null() | (PROCESS == "COPY")),
    )
    submits = NAME.str.contains(SUBMISSION)
    launches, work = trace.linked("DataFlow", calls.filter(submits), on_gpu)
    work = work.with_columns(stream=pl.coalesce("queue", "tid")).filter(~NAME.is_in(["Marker", "<barrier packet>"]))
    work = work.with_columns(device=pl.coalesce("device", "gpu", pl.col("device").min()))
    is_copy, is_memset = (PROCESS == "COPY") | NAME.str.contains(r"^Copy[A-Z]\w+To[A-Z]"), NAME == "FillBuffer"
    trace.meta.gpus = ["AMD GPU"]
    frames = {
        "kernels": work.filter(~is_copy, ~is_memset),
        "copies": described(work.filter(is_copy, ~is_memset), NAME),
        "memsets": work.filter(is_memset),
        "api_calls": pl.concat([launches, calls.filter(~submits)], how="diagonal").sort("row"),
        "ranges": spans.filter(PROCESS.str.starts_with("Markers")),
    }
    # `ts` is in whole microseconds, and some versions count it from the first event.
    shift = spans.select((pl.col("begin") - pl.col("start_ns")).median()).item() or 0
    exact = {
        "start_ns": pl.coalesce("begin", pl.col("start_ns") + round(shift)),
        "end_ns": pl.coalesce("finish", pl.col("end_ns") + round(shift)),
        "pid": pl.coalesce("owner", pl.col("owner").max(), "pid"),
    }
    return trace.recording({name: frame.with_columns(**exact) for name, frame in frames.items()})

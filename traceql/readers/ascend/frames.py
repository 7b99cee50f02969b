"""`Ascend Hardware` holds the device's tasks and `CANN` the calls; `Overlap Analysis` and the like repeat them."""

import polars as pl

from traceql.model.recording import Recording
from traceql.readers.chrome.fields import Field
from traceql.readers.chrome.flat import FlatTrace
from traceql.readers.copies import described
from traceql.readers.source import Source
from traceql.vocabulary.host import ANNOTATION

_FIELDS = (
    Field("task", "Task Type", "text"),
    Field("stream", "Stream Id"),
    Field("bytes", "size(B)"),
    Field("operation", "operation", "text"),
    Field("input_dims", "Input Dims", "json"),
    Field("sequence", "Sequence number"),
)
_NO_WORK = r"(?i)wait|record|reset|profil|place_?holder|label|^model_|^stream_|^notify|write_value"
NAME, PROCESS, CATEGORY = pl.col("name").cast(pl.String), pl.col("process"), pl.col("kind")


def build_recording(source: Source) -> Recording:
    trace = FlatTrace(source, "ascend", _FIELDS)
    spans, task = trace.spans, pl.col("task").cast(pl.String)
    is_hardware = PROCESS.str.starts_with("Ascend Hardware") | ((PROCESS == "") & task.is_not_null())
    tasks = spans.filter(is_hardware).with_columns(
        device=pl.col("pid").rank("dense") - 1, stream=pl.coalesce("stream", "tid")
    )
    calls, tasks = trace.linked("HostToDevice", spans.filter(PROCESS.str.starts_with("CANN")), tasks)
    work = tasks.filter(
        ~task.str.contains(_NO_WORK).fill_null(False), ~NAME.str.contains(r"^[A-Z_ ]*(WAIT|RECORD|PROFILING)[A-Z_ ]*$")
    )
    is_copy = pl.concat_str(task, NAME, separator=" ", ignore_nulls=True).str.contains(r"MEMCPY|[SP]\w*DMA")
    host = spans.filter(CATEGORY.is_in(["cpu_op", "python_function", "user_annotation"]))
    is_range = (CATEGORY == "user_annotation") | NAME.str.contains(ANNOTATION)
    kind = pl.when(CATEGORY == "cpu_op").then(pl.lit("operator")).otherwise(pl.lit("python"))
    trace.meta.gpus = ["Ascend NPU"] if tasks.height or calls.height else []
    return trace.recording(
        {
            "kernels": work.filter(~is_copy).drop("bytes"),
            "copies": described(work.filter(is_copy), pl.col("operation").cast(pl.String).str.replace_all(" ", "_")),
            "api_calls": calls,
            "ranges": host.filter(is_range),
            "ops": host.filter(~is_range).with_columns(kind=kind),
        }
    )

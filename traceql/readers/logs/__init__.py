"""Training and serving logs: step times and phase timers, without a timeline."""

from typing import TYPE_CHECKING

from traceql.model.errors import TraceError
from traceql.readers.logs import metrics, serving
from traceql.readers.logs.lines import relevant_lines
from traceql.readers.source import Source

if TYPE_CHECKING:
    from traceql.model.recording import Recording

# One run often writes several of these. The first that a log has gives its steps, so that nothing counts twice.
_DIALECTS = (
    metrics.profiling_context,
    metrics.slime_perf,
    metrics.verl,
    metrics.trl,
    metrics.slime_timers,
    serving.tensorrt_llm,
    serving.vllm_cycles,
)


def read_log(source: Source) -> "Recording":
    import polars as pl

    from traceql.model.recording import Metadata, Recording

    lines = relevant_lines(source)
    log = next((log for dialect in _DIALECTS if (log := dialect(lines)).passes), None)
    if log is None:
        raise TraceError(
            "It is text, but neither a trace nor a log with timing lines that traceql knows (slime, vime, verl, TRL, "
            "TensorRT-LLM, vLLM, ProfilingContext); pass a torch.profiler trace or an nsys export."
        )
    serving.add_engine_sleep(log, lines)
    rows = [
        (one.number, timer.name, round(timer.seconds * 1e9), position, timer.within)
        for position, one in enumerate(log.passes)
        for timer in one.timers
    ]
    types = {"step": pl.Int64, "name": pl.String, "duration_ns": pl.Int64, "position": pl.Int64, "within": pl.String}
    meta = Metadata(format="log", frameworks=log.frameworks, damage=source.damage, window_spent_at=log.window_spent_at)
    return Recording.of(source.path, meta, {"timers": pl.DataFrame(rows, types, orient="row")})

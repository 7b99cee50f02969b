"""Pushing weights to the inference engine takes a large part of the step.

A warning when `weight_sync` is a tenth of working time. Collectives inside the phase count as communication, and sleep
or wake inside it as offload.

An engine that shares its weights with the trainer needs no sync at all. Otherwise send tensors in large buckets, over
NCCL or CUDA IPC rather than through the host or the disk.

Evidence: `share`, `weight_sync_ns`, `estimated_speedup`.
"""

from collections.abc import Iterator

from traceql.analysis.steps.process import Process
from traceql.analysis.trace import Analysis
from traceql.detectors._shared import part_too_large
from traceql.model.summary import Finding

_FIX = (
    "Skip the sync if the engine shares weights with the trainer; otherwise send them in large buckets over NCCL or "
    "CUDA IPC, not through the host or the disk."
)


def check_process(analysis: Analysis, process: Process) -> Iterator[Finding]:
    return part_too_large(process, "weight-sync", "weight_sync", analysis.limits.weight_sync_share, "Weight sync", _FIX)

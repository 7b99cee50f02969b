"""The GPU waits for the next batch.

A warning when `data` is 15% of working time. Loading that runs while kernels do, or on a background thread, costs
nothing and is not counted.

Load in worker processes (`num_workers`), pin the batches, keep workers between epochs (`persistent_workers`), and move
heavy decoding or augmentation offline or onto the GPU.

Evidence: `share`, `data_ns`, `estimated_speedup`.
"""

from collections.abc import Iterator

from traceql.analysis.steps.process import Process
from traceql.analysis.trace import Analysis
from traceql.detectors._shared import part_too_large
from traceql.model.summary import Finding

_FIX = (
    "Raise DataLoader's num_workers (0 loads in the training process), set pin_memory=True and "
    "persistent_workers=True, and move heavy preprocessing offline."
)


def check_process(analysis: Analysis, process: Process) -> Iterator[Finding]:
    return part_too_large(process, "data-loader", "data", analysis.limits.data_share, "Waiting for data", _FIX)

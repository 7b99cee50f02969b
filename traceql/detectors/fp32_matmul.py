"""Matrix products run in full FP32, which leaves the tensor cores unused.

A note, from 5% of kernel time. TF32 and FP32 are told apart by the kernel's name. Allow TF32 with
`torch.set_float32_matmul_precision("high")`, or run under `torch.autocast`; a GPU without TF32 has only the latter.
Check that the model's accuracy holds.

The prediction assumes that those kernels get 3 times faster, or by the ratio of the GPU's peaks if that is less.

Evidence: `share`, `kernel_ns`, `kernels`, `modules`, `functions`, `operators`, `assumption`.
"""

import re

import polars as pl

from traceql.analysis.cost.operators import peaks_of, precision_of
from traceql.detectors._kernel_notes import Waste, kernel_note
from traceql.detectors._rule import Scope
from traceql.model.names import renamed
from traceql.vocabulary.gpus import WITHOUT_TF32

_GAIN = 3


def _find(scope: Scope, kernels: pl.DataFrame) -> Waste:
    gpus = scope.analysis.meta.gpus
    peaks = peaks_of(gpus, scope.analysis.settings).tflops
    has_tf32 = not any(re.search(WITHOUT_TF32, name) for name in gpus) and peaks.get("tf32", 1) > peaks.get("fp32", 0)
    faster = peaks.get("tf32" if has_tf32 else "fp16")
    gain = min(_GAIN, faster / peaks["fp32"]) if faster and "fp32" in peaks else _GAIN
    autocast = "run under torch.autocast in 16 bits"
    return Waste(
        kernels.filter(pl.col("kernel_class") == "gemm", renamed(kernels["name"], precision_of) == "fp32").with_columns(
            factor=1 / gain
        ),
        "Matrix products in full FP32",
        f'Set torch.set_float32_matmul_precision("high"), or {autocast}.'
        if has_tf32
        else f"This GPU gains nothing from TF32, so {autocast}.",
        f"if they run {gain:.2g} times as fast",
    )


RULE = kernel_note(_find)

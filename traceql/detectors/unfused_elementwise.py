"""Chains of small elementwise kernels each read and write a whole tensor.

A note, from 5% of kernel time. A chain is three or more of torch's elementwise or reducing kernels in a row on one stream,
within one call of a module. A hand-written norm, rotary embedding or activation is the usual one. `torch.compile` makes one
kernel of each chain, as does a fused operator such as `F.rms_norm`, or `fused=True` for an optimizer.

    output = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight  # fault: six kernels
    model = torch.compile(model)  # cure: fuses them

The prediction assumes that each chain is launched by one operator, and takes as long as its longest kernel does now.

Evidence: `share`, `kernel_ns`, `kernels`, `modules`, `functions`, `operators`, `assumption`.
"""

import polars as pl

from traceql.analysis.timeline import intervals
from traceql.analysis.timeline.intervals import LENGTH
from traceql.diagnosis.patterns.kernel_notes import Waste, kernel_note
from traceql.diagnosis.rule import Scope
from traceql.model.names import matches
from traceql.vocabulary import host
from traceql.vocabulary.kernels import EAGER_ELEMENTWISE

_LEAST_CHAIN = 3  # fusing two saves little
_STALLED = 20  # an operator this many times the usual is held up by something that fusing leaves, such as a module load


def _find(scope: Scope, kernels: pl.DataFrame) -> Waste | None:
    is_small = matches(kernels["name"], EAGER_ELEMENTWISE)
    if scope.traced is None or not is_small.any():
        return None
    rows = kernels.with_columns(is_small=is_small, step=scope.traced.step_of(kernels["launch_ns"]))
    rows = rows.with_columns(chain=pl.struct("is_small", "stream", "module_call", "step").rle_id()).filter("is_small")
    # The same kernel again and again works on one tensor after another, and those do not fuse.
    rows = rows.filter(pl.len().over("chain") >= _LEAST_CHAIN, pl.col("name").n_unique().over("chain") > 1)
    rows = rows.with_columns(factor=(LENGTH.max() / LENGTH.sum().clip(1)).over("chain"))
    fused = rows.filter(pl.int_range(pl.len()).over("chain") > 0)
    operators = scope.traced.tree.operators
    calls = operators.at(scope.traced.activity.of_launch("tid", fused), fused["launch_ns"])
    launching = intervals.union(
        operators.rows[calls.drop_nulls()].filter(LENGTH <= _STALLED * LENGTH.quantile(0.5, "lower"))
    )
    optimizer = intervals.union(scope.traced.activity.annotations(host.OPTIMIZER_STEP))
    in_optimizer = rows.filter(intervals.within(optimizer, rows["launch_ns"]))
    fix = "Fuse them with torch.compile, or use a fused operator such as F.rms_norm."
    if scope.analysis.lexicon.serves or scope.traced.activity.ops.has(host.COMPILED_REGION):
        fix = "Bring them into the compiled part of the model, or use a fused operator such as F.rms_norm."
    if 2 * intervals.length(in_optimizer) > intervals.length(rows):
        fix = "Most are the optimizer's: use torch.optim's Adam, AdamW or SGD with fused=True, or compile its step."
    elif 2 * intervals.length(rows.filter(matches(rows["operator"], host.COMPILED_REGION))) > intervals.length(rows):
        fix = 'Most are in compiled code whose backend does not fuse: pass backend="inductor" to torch.compile.'
    return Waste(
        rows, "Chains of elementwise kernels", fix, "if each chain is one launch of its longest kernel", launching
    )


RULE = kernel_note(_find)

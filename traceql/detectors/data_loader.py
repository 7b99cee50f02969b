"""The GPU waits for the next batch.

A warning when `data` is 15% of the steady step. Loading that runs while kernels do, or on a background thread, costs
nothing and is not counted. Nor are an evaluation's batches, in a trace that also trains.

Load in worker processes (`num_workers`), pin the batches, keep workers between epochs (`persistent_workers`), and move
heavy decoding or augmentation offline or onto the GPU.

Evidence: `share`, `data_ns`, `estimated_speedup`.
"""

from traceql.detectors._parts import part_rule
from traceql.detectors._rule import Scope
from traceql.model.thresholds import Threshold
from traceql.vocabulary import host

SHARE = Threshold("data-share", 0.15, "Share of the steady step spent waiting for data")


def _fix(scope: Scope) -> str:
    if scope.traced and scope.traced.activity.annotations(host.MULTIPROCESS_LOADER).height:
        return scope.fix(
            None,
            "The loader's workers cannot keep up: add more or raise prefetch_factor, set persistent_workers=True, and "
            "move heavy preprocessing offline.",
        )
    return scope.fix(
        None,
        "Raise DataLoader's num_workers (0 loads in the training process), set pin_memory=True and "
        "persistent_workers=True, and move heavy preprocessing offline.",
    )


RULE = part_rule("data", SHARE, "Waiting for data", _fix)

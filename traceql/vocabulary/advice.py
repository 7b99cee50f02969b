"""Advice that more than one place gives, or takes back."""

GATE_ON_WORK = (
    "Gate the capture on working iterations: advance the profiler only after a pass that ran the model, or use "
    "traceql.capture.Capture, whose window idle passes cannot use up."
)
RULE_OUT_STRAGGLER = " Inspect all ranks together to rule out a straggler."  # not for one who has just done so

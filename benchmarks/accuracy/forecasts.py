"""Another GPU, and another batch

The operators' times are those that the authors of NeuSight measured on six GPUs, in FP32. Each file forecasts every
other of its model that differs in the GPU alone, or in the batch alone. The GPUs' rates were fitted to GPT-2, and BERT
was not fitted, except that it gave the rates of short products on the L4 and the A100 PCIe. So BERT's rows are the ones
to go by. Their largest misses all have the T4 on one side.
"""

import json
from itertools import permutations
from statistics import mean

import traceql
from benchmarks.accuracy import real_input, table

ORDER = 40


def errors(model: str, differing: str) -> list[float]:
    """Of each forecast from one file to another that differs in `gpu` or in `batch`."""
    folder, same = real_input("other-gpus"), "batch" if differing == "gpu" else "gpu"
    runs = {
        name: run for name, run in json.loads((folder / "expected.json").read_text()).items() if run["model"] == model
    }
    traces, found = {name: traceql.load(folder / name) for name in runs}, []
    for (name, source), (_, target) in permutations(runs.items(), 2):
        if source[same] == target[same]:
            change = target["gpu"] if differing == "gpu" else target["batch"] / source["batch"]
            found.append(traceql.whatif(traces[name], **{differing: change}).after_ns / 1e6 / target["step_ms"] - 1)
    return found


def measure() -> str:
    rows = []
    for option in ("gpu", "batch"):
        for model, title in (("bert_large", "BERT Large"), ("gpt2_large", "GPT-2 Large (fitted)")):
            sizes = list(map(abs, errors(model, option)))
            rows.append((f"`--{option}`", title, str(len(sizes)), f"{mean(sizes):.1%}", f"{max(sizes):.1%}"))
    return table(("Option", "Model", "Forecasts", "Mean error", "Worst"), rows)

"""Each GPU's peaks as its maker gives them: dense TFLOP/s by type, and memory bandwidth in GB/s."""

import re
from typing import NamedTuple


class Gpu(NamedTuple):
    """`fp32` is without tensor cores on NVIDIA's, and on the matrix cores on AMD's. Sparse figures are halved."""

    name: str
    pattern: str
    gb_per_s: float
    tflops: dict[str, float]
    source: str


def _tflops(
    fp32: float, tf32: float | None, half: float, fp8: float | None = None, **others: float
) -> dict[str, float]:
    peaks = {"fp32": fp32, "tf32": tf32, "fp16": half, "bf16": half, "fp8": fp8, **others}
    return {name: peak for name, peak in peaks.items() if peak}


_H100, _H100_NVL = _tflops(66.9, 494.7, 989.4, 1978.9, int8=1978.9), _tflops(60, 417.5, 835.5, 1670.5, int8=1670.5)
_A100, _MI300 = _tflops(19.5, 156, 312, int8=624, fp64=19.5), _tflops(163.4, 653.7, 1307.4, 2614.9, int8=2614.9)

GPUS = (  # the first match wins
    Gpu("V100 SXM2", r"V100-SXM2", 900, {"fp32": 15.7, "fp16": 125, "fp64": 7.8}, "NVIDIA V100 datasheet"),
    Gpu("V100 PCIe", r"V100-PCIE", 900, {"fp32": 14, "fp16": 112, "fp64": 7}, "NVIDIA V100 datasheet"),
    Gpu("T4", r"\bT4$", 320, {"fp32": 8.1, "fp16": 65, "int8": 130}, "NVIDIA T4 datasheet"),
    Gpu("A10", r"\bA10$", 600, _tflops(31.2, 62.5, 125, int8=250), "NVIDIA A10 datasheet"),
    Gpu("A100 80GB PCIe", r"A100.*(80GB.PCIe|PCIe.80GB)", 1935, _A100, "NVIDIA A100 datasheet"),
    Gpu("A100 80GB SXM", r"A100.*80GB", 2039, _A100, "NVIDIA A100 datasheet"),
    Gpu("A100 40GB", r"A100.*(40GB|PG509-200)", 1555, _A100, "NVIDIA A100 datasheet"),
    Gpu("L4", r"\bL4$", 300, _tflops(30.3, 60, 121, 242.5, int8=242.5), "NVIDIA L4 datasheet"),
    Gpu("L40S", r"\bL40S$", 864, _tflops(91.6, 183, 362.05, 733, int8=733), "NVIDIA L40S datasheet"),
    Gpu("H100 NVL", r"\bH100.NVL", 3900, _H100_NVL, "NVIDIA H100 datasheet"),
    Gpu(
        "H100 PCIe",
        r"\bH100.PCIe",
        2000,
        _tflops(51.2, 378, 756, 1513, int8=1513),
        "NVIDIA H100 architecture whitepaper",
    ),
    Gpu("H100 SXM", r"\bH100($|.*(HBM3|SXM))", 3350, _H100, "NVIDIA H100 architecture whitepaper"),
    Gpu("H200 NVL", r"\bH200.NVL", 4800, _H100_NVL, "NVIDIA H200 datasheet"),
    Gpu("H200 SXM", r"\bH200\b", 4800, _H100, "NVIDIA H200 datasheet"),
    Gpu(
        "B200",
        r"\bB200\b",
        8000,
        _tflops(75, 1125, 2250, 4500, int8=4500, fp4=9000),
        "NVIDIA HGX B200 specifications, for one of 8",
    ),
    Gpu("RTX 3090", r"RTX 3090$", 936, _tflops(35.6, 35.6, 71, int8=284), "NVIDIA GA102 whitepaper, FP32 accumulation"),
    Gpu(
        "RTX 4090",
        r"RTX 4090$",
        1008,
        _tflops(82.6, 82.6, 165.2, 330.3, int8=660.6),
        "NVIDIA Ada whitepaper, FP32 accumulation",
    ),
    Gpu(
        "RTX 5090",
        r"RTX 5090$",
        1792,
        _tflops(104.8, 104.8, 209.5, 419, int8=838),
        "NVIDIA RTX Blackwell whitepaper, FP32 accumulation",
    ),
    Gpu(
        "MI250X", r"MI250X", 1638, _tflops(47.9, None, 191.5, int8=191.5), "AMD MI250X datasheet, for one of its 2 dies"
    ),
    Gpu("MI300X", r"MI300X", 5300, _MI300, "AMD MI300X datasheet"),
    Gpu("MI325X", r"MI325X", 6000, _MI300, "AMD MI325X datasheet"),
    Gpu("MI355X", r"MI355X", 8000, _tflops(157.3, None, 2516.6, 5033.2, int8=5033.2), "AMD MI355X datasheet"),
)
# In a GPU's name, or in those of its API calls.
NVIDIA = r"(?i:nvidia|tesla|geforce|quadro)|\b[AHBLV]\d{2,3}\b|^cu(da)?[A-Z]"
OTHER_VENDORS = {"ROCm's tracer": r"AMD|Radeon|^hip[A-Z]", "Intel's PTI": r"Intel|^(ur|ze)[A-Z]"}
WITHOUT_TF32 = r"V100|\bT4\b|P100|RTX 20|MI[12]\d\d|MI35\d"


def gpu_named(name: str) -> Gpu | None:
    return None if "MIG" in name else next((gpu for gpu in GPUS if re.search(gpu.pattern, name, re.IGNORECASE)), None)

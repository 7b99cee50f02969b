"""How many cores this process may use."""

import os


def available_cores() -> int:
    """The CPU affinity, capped by POLARS_MAX_THREADS so that one setting limits every pool."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cap = os.environ.get("POLARS_MAX_THREADS", "")
    return max(1, min(cores, int(cap))) if cap.isdigit() else cores

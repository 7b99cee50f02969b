"""Give every nanosecond of a window to exactly one part."""

import polars as pl

from traceql.analysis import intervals
from traceql.analysis.tree.activity import IS_COMMUNICATION, IS_COMPUTE, KIND, Activity
from traceql.analysis.intervals import LENGTH
from traceql.analysis.steps.phases import OFFLOAD_PHASES, PHASE, phase_set
from traceql.model.summary import PARTS

PART_COLUMNS = [f"{part}_ns" for part in PARTS]


def break_down(
    activity: Activity, windows: pl.DataFrame, phases: pl.DataFrame, remapping: pl.DataFrame
) -> pl.DataFrame:
    """A column for each part, and `gpu_idle_ns`.

    Each part is what it adds to the union of those before it. Averaging those running totals over the devices,
    rather than the parts, keeps the sum exact.
    """
    weight_sync = phase_set(phases, ["weight_sync"])
    offload = intervals.union(phase_set(phases, OFFLOAD_PHASES), remapping)
    data = phases.filter(PHASE == "data")
    devices = activity.devices or [None]
    nothing = pl.zeros(windows.height, pl.Int64, eager=True)
    totals, busy = [nothing] * (len(PARTS) - 1), nothing
    for device in devices:
        layers = (
            activity.on_device(device, IS_COMPUTE),
            activity.on_device(device, IS_COMMUNICATION),
            weight_sync,
            intervals.union(offload, activity.on_device(device, KIND == "transfer")),
            data,
        )
        so_far, covered = intervals.EMPTY, nothing
        for index, layer in enumerate(layers):
            if layer.height:
                is_all_there_is = index == 0 and layer.height == activity.gpu.height
                so_far = activity.busy if is_all_there_is else intervals.union(so_far, layer)
                covered = intervals.covered(so_far, windows)
            totals[index] = totals[index] + covered
        busy = busy + intervals.covered(activity.busy_by_device.get(device, intervals.EMPTY), windows)
    duration = windows.select(LENGTH).to_series()
    running = [nothing, *(total // len(devices) for total in totals), duration]
    parts = {column: running[index + 1] - running[index] for index, column in enumerate(PART_COLUMNS)}
    return pl.DataFrame({"gpu_idle_ns": duration - busy // len(devices)} | parts)

"""Waits that make no API call: the host spins on memory that a communication kernel writes, as DeepEP's does."""

import numpy as np
import polars as pl

from traceql.analysis.timeline import intervals
from traceql.analysis.timeline.sets import FOREVER, NULL, Array, array, in_order

_LEAST_SILENCE_NS = 500_000  # a host that only prepares its next launch is back well before this
_WAKES_WITHIN_NS = 100_000  # of the kernel's end, either way: it writes its result a little before it ends
_LEAST_WAITS, _WAITING_SHARE = 3, 0.75  # of one kernel's launches; host work may end just then by chance, but seldom


def polling_waits(collectives: pl.DataFrame, api_calls: pl.DataFrame) -> pl.DataFrame:
    """Rows of `name`, times and `tid`, from rows of `Activity.gpu` that have a launch and an end.

    A thread waited for a kernel if it made no call from the launch until the kernel's end, and does so time after time.
    """
    launches = api_calls[["end_ns", "tid"]][collectives["launch"]]
    returned, ended = array(launches["end_ns"]), array(collectives["end_ns"])
    resumed = _next_call(api_calls, array(launches["tid"]), returned)
    waited = (returned != NULL) & (resumed >= returned + _LEAST_SILENCE_NS) & (abs(resumed - ended) <= _WAKES_WITHIN_NS)
    kernel = array(collectives["name"].to_physical().fill_null(0))
    waits, runs = np.bincount(kernel, waited)[kernel], np.bincount(kernel)[kernel]
    rows = pl.DataFrame({"start_ns": returned, "end_ns": np.maximum(resumed, ended), "tid": launches["tid"]})
    rows = intervals.rows_where(rows, waited & (waits >= np.maximum(_LEAST_WAITS, _WAITING_SHARE * runs)))
    return rows.insert_column(0, pl.Series("name", ["polling the GPU"] * rows.height, pl.Categorical))


def _next_call(api_calls: pl.DataFrame, threads: Array, times: Array) -> Array:
    """For each thread and time, when that thread's next call began."""
    found = np.full(len(times), FOREVER)
    for tid in np.unique(threads[threads != NULL]).tolist():
        starts = in_order(array(api_calls["start_ns"].filter(api_calls["tid"] == tid)))
        asking = np.flatnonzero(threads == tid)
        following = starts.searchsorted(times[asking])
        has_next = following < len(starts)
        found[asking[has_next]] = starts[following[has_next]]
    return found

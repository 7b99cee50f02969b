"""Which of gloo's sends each of its receives got. The trace names no peer, so their times must tell.

A send's range opens only after the message has left, and closes when the sender waits for it. On busy cores the sender
can lose its turn in between, so a receive may end before the range of its own send begins.
"""

from typing import NamedTuple

import numpy as np

from traceql.analysis.arrays import NONE, Flags, Floats, Ints
from traceql.model.limits import HOST_SLACK_NS

_DESCHEDULED_NS = 20_000_000  # a few of the scheduler's time slices, for which a rank may have stood still
_REAL_LINK = 0.5  # of the handovers on a rank's busiest link; ranks in step with each other coincide up to 0.4 as often


class Messages(NamedTuple):
    """Sends in the order of their starts, or receives in the order of their ends."""

    rows: Ints
    owner: Ints
    starts: Floats
    ends: Floats


def gloo_pairs(owner: Ints, starts: Floats, ends: Floats, is_send: Flags) -> tuple[Ints, Ints]:
    """The rows of the receives that got a send, and of their sends.

    A receive that had to wait ends just as its send begins. Those moments first show which ranks talk to each other,
    and are then paired among such ranks alone. The rest are paired by overlap. Busy cores blur both signs, so looser
    readings are tried too, and one is taken if it pairs more.
    """
    in_order = (np.flatnonzero(side)[np.argsort(times[side])] for side, times in ((is_send, starts), (~is_send, ends)))
    sends, receives = (Messages(rows, owner[rows], starts[rows], ends[rows]) for rows in in_order)
    anyone = ~np.eye(int(owner.max()) + 1, dtype=bool)
    are_linked = _links(sends, receives, _awaited(sends, receives, anyone), anyone)
    by_any, by_long = (_awaited(sends, receives, are_linked, waited_ns) for waited_ns in (0, HOST_SLACK_NS))
    tries = (
        _with_the_rest(sends, receives, awaited, are_linked, slack_ns)
        for awaited, slack_ns in ((by_any, 0), (by_long, 0), (by_long, _DESCHEDULED_NS))
    )
    send_of = max(tries, key=lambda send_of: int((send_of >= 0).sum()))
    return receives.rows[send_of >= 0], sends.rows[send_of[send_of >= 0]]


def _awaited(sends: Messages, receives: Messages, are_linked: Flags, waited_ns: int = 0) -> Ints:
    """For each receive that lasted so long, the nearest rank's send that began just before it ended, or NONE."""
    first = np.searchsorted(sends.starts, np.maximum(receives.starts, receives.ends - HOST_SLACK_NS))
    last = np.searchsorted(sends.starts, receives.ends, "right")
    send_of, is_free = np.full(len(receives.rows), NONE), np.ones(len(sends.rows), dtype=bool)
    for receive in np.flatnonzero((last > first) & (receives.ends - receives.starts >= waited_ns)).tolist():
        receiver, fresh = receives.owner[receive], np.arange(first[receive], last[receive])[::-1]
        if len(fresh := fresh[is_free[fresh] & are_linked[receiver, sends.owner[fresh]]]):
            send_of[receive] = fresh[np.abs(sends.owner[fresh] - receiver).argmin()]
            is_free[send_of[receive]] = False
    return send_of


def _links(sends: Messages, receives: Messages, send_of: Ints, anyone: Flags) -> Flags:
    """For each two ranks, whether they talk: often, or as far apart as most that do. With no sign of it, any may."""
    counts = np.zeros(anyone.shape)
    np.add.at(counts, (receives.owner[send_of >= 0], sends.owner[send_of[send_of >= 0]]), 1)
    counts += counts.T
    is_often = counts >= _REAL_LINK * counts.max(axis=1, keepdims=True)
    apart = np.abs(np.subtract.outer(np.arange(len(counts)), np.arange(len(counts))))
    stride = np.bincount(apart.ravel(), counts.ravel()).argmax()
    return np.asarray((is_often & is_often.T | (apart == stride)) & anyone)


def _with_the_rest(sends: Messages, receives: Messages, awaited: Ints, are_linked: Flags, slack_ns: int) -> Ints:
    """Each receive that has no send yet takes the one under way that ends first, which later ones need least."""
    send_of, is_free = awaited.copy(), ~np.isin(np.arange(len(sends.rows)), awaited)
    first = np.searchsorted(np.maximum.accumulate(sends.ends), receives.starts - slack_ns)
    last = np.searchsorted(sends.starts, receives.ends + slack_ns, "right")
    for receive in np.flatnonzero(awaited < 0).tolist():
        near = np.arange(first[receive], last[receive])
        is_open = is_free[near] & (sends.ends[near] >= receives.starts[receive] - slack_ns)
        if len(near := near[is_open & are_linked[receives.owner[receive], sends.owner[near]]]):
            is_late = sends.starts[near] > receives.ends[receive]
            send_of[receive] = near[np.lexsort((sends.ends[near] // HOST_SLACK_NS, is_late))[0]]
            is_free[send_of[receive]] = False
    return send_of

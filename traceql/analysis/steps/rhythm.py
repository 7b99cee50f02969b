"""The pattern in a run of step times: warm-up, a cycle, changes of regime, and outliers."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import log, sqrt
from statistics import median, median_low
from typing import NamedTuple

_RETURNS = 0.75  # of the slow steps must return for a cycle, so that one may be missed in four
_DEVIATIONS = 4.5  # median absolute deviations that the run's own scatter may explain
_LEAST_STEPS = 3  # of fewer, a median tells nothing
_LEAST_BEFORE = 2  # steps before a change; one alone is an outlier
_CHANGE_DEVIATIONS = 3  # as `_DEVIATIONS`, between two medians, which scatter less than steps do
_FEWEST_FAST = 1 / 8  # of the steps: in a cycle of mostly slow steps, the median is a slow one
_MOST_COSTS = 8  # slow steps in one cycle; each more costs a pass over the steps
_MOST_SPLITS = 3  # deep, which allows eight regimes
_STAYS, _WAS_APART = 0.85, 0.6  # the steps after a change, and before it, that must lie on their own side of it
_MOST_NOISE = 0.1  # as a share of the step: a warm-up scatters more, which must not hide its end


class Rhythm(NamedTuple):
    warmup: int = 0  # how many steps
    cycle: int | None = None  # its length in steps
    changes: Sequence[int] = ()  # where each later regime begins
    outliers: Sequence[int] = ()


def read_rhythm(times: Sequence[float], ratio: float) -> Rhythm:
    """Two steps differ clearly if one takes `ratio` times as long as the other."""
    if len(times) < _LEAST_STEPS:
        return Rhythm()
    if cycle := _cycle(times, ratio):  # from here on, each step is held against its own place in the cycle
        usual = [median_low(times[place::cycle]) for place in range(cycle)]
        times = [time / usual[index % cycle] for index, time in enumerate(times)]
    changes = _changes(times, ratio, _MOST_SPLITS)
    warmup = changes.pop(0) if changes and _ends_warmup(times, changes[0]) else 0
    outliers = [
        start + index
        for start, end in pairwise((warmup, *changes, len(times)))
        for index in _outliers(times[start:end], ratio)
    ]
    first_regime = median(times[warmup : next(iter(changes), None)])
    while outliers and outliers[0] == warmup and times[warmup] > first_regime:  # slow from the start, so warm-up too
        warmup = outliers.pop(0) + 1
    return Rhythm(warmup, cycle, changes, outliers)


def _ends_warmup(times: Sequence[float], change: int) -> bool:
    """A change to faster steps, in the first half."""
    return change <= len(times) / 2 and median(times[:change]) > median(times[change:])


def _median_and_scatter(times: Sequence[float]) -> tuple[float, float]:
    middle = median(times)
    return middle, median(abs(time - middle) for time in times)


def _outliers(times: Sequence[float], ratio: float) -> list[int]:
    if len(times) < _LEAST_STEPS:
        return []
    middle, scatter = _median_and_scatter(times)
    return [
        index
        for index, time in enumerate(times)
        if abs(time - middle) > _DEVIATIONS * scatter and (time > middle * ratio or time * ratio < middle)
    ]


def _cycle(times: Sequence[float], ratio: float) -> int | None:
    """The period with which steps that are clearly slower than the rest return."""
    ordered = sorted(times)
    for fast in dict.fromkeys((median_low(ordered), ordered[int(len(ordered) * _FEWEST_FAST)])):
        is_slow = [time > fast * ratio for time in times]
        slow = [index for index, flag in enumerate(is_slow) if flag]
        others = [time for time, flag in zip(times, is_slow, strict=True) if not flag]
        is_one_stretch = len(slow) < 2 or all(is_slow[slow[0] : slow[-1]])
        if is_one_stretch or not others:
            continue
        middle, scatter = _median_and_scatter(others)
        extra = median_low(times[index] for index in slow) - middle
        if extra <= _DEVIATIONS * scatter:
            continue
        for period in _likely_periods(slow):
            returns = _returns(is_slow, period)
            # One return alone could be chance, unless the cost is large and the same both times.
            if returns > 1 or (returns and extra > middle and _last_two_are_alike(times, is_slow, period, ratio)):
                return period
    return None


def _likely_periods(slow: list[int]) -> list[int]:
    """The commonest distance from a slow step to the next, to the second next, and so on."""
    distances = (Counter(b - a for a, b in zip(slow, slow[n:], strict=False)) for n in range(1, _MOST_COSTS + 1))
    commonest = {max(counts, key=lambda distance: (counts[distance], distance)) for counts in distances if counts}
    return sorted(commonest - {1})


def _returns(is_slow: list[bool], period: int) -> int:
    """How many slow steps are slow again a period later; none, if the steps do not keep to that period."""
    if 2 * period > len(is_slow) + 1 or all(is_slow[-period:]):
        return 0
    returned, share = _slow_again(is_slow, period)
    # In a slow stretch steps are slow again at any short distance, and most of all at the next step.
    return returned if share >= _RETURNS and share > _slow_again(is_slow, 1)[1] else 0


def _slow_again(is_slow: list[bool], distance: int) -> tuple[int, float]:
    """How many pairs of steps that far apart are both slow, and their share of the pairs in which either is."""
    opening = is_slow.index(False)  # the steps before it may be warm-up, which need not return
    pairs = [pair for at, pair in enumerate(zip(is_slow, is_slow[distance:], strict=False)) if at >= opening or pair[1]]
    both = sum(map(all, pairs))
    return both, both / max(sum(map(any, pairs)), 1)


def _last_two_are_alike(times: Sequence[float], is_slow: list[bool], period: int, ratio: float) -> bool:
    """The last slow step, and the one a period before it, which must not be part of a long warm-up."""
    last, opening = max(index for index, flag in enumerate(is_slow) if flag), is_slow.index(False)
    if last - period < (opening if opening > 1 else 0):
        return False
    shorter, longer = sorted((times[last], times[last - period]))
    return longer < ratio * shorter


def _changes(times: Sequence[float], ratio: float, depth: int) -> list[int]:
    """Where the level shifts and stays shifted."""
    if (
        not depth
        or (split := _likeliest_change(times, ratio)) is None
        or not _lasts(times[:split], times[split:], ratio)
    ):
        return []
    later = (split + change for change in _changes(times[split:], ratio, depth - 1))
    return [*_changes(times[:split], ratio, depth - 1), split, *later]


def _likeliest_change(times: Sequence[float], ratio: float) -> int | None:
    """The place that parts the logarithms of the times into the two most different means."""
    if (count := len(times)) < _LEAST_BEFORE + _LEAST_STEPS:
        return None
    ordered = sorted(times)
    low, high = ordered[_LEAST_BEFORE - 1], ordered[-_LEAST_STEPS]  # so that a spike does not decide the place
    if high < low * ratio:
        return None
    sums = list(accumulate(log(min(max(time, low), high)) for time in times))
    places = range(_LEAST_BEFORE, count - _LEAST_STEPS + 1)
    return max(places, key=lambda at: (sums[at - 1] - sums[-1] * at / count) ** 2 / (at * (count - at)))


def _lasts(earlier: Sequence[float], later: Sequence[float], ratio: float) -> bool:
    """Whether the two levels differ clearly, beyond their noise, and the later one holds to the end."""
    (before, scatter_before), (after, scatter_after) = _median_and_scatter(earlier), _median_and_scatter(later)
    noise = max(min(scatter_before / before, _MOST_NOISE), scatter_after / after)
    if max(before, after) < ratio * min(before, after) or abs(log(after / before)) <= _CHANGE_DEVIATIONS * noise:
        return False
    halfway = sqrt(before * after)

    def at_later_level(times: Sequence[float]) -> int:
        return sum((time > halfway) == (after > before) for time in times)

    was_apart = len(earlier) - at_later_level(earlier) >= max(_WAS_APART * len(earlier), _LEAST_BEFORE)
    went_back = not at_later_level(later[-2:])
    return was_apart and at_later_level(later) >= _STAYS * len(later) and not went_back

"""A confidence interval for the ratio of two medians."""

from collections.abc import Sequence
from math import comb, exp, log, sqrt
from statistics import NormalDist, median

_NORMAL = NormalDist()


def ratio_interval(before: Sequence[int], after: Sequence[int]) -> tuple[float, float]:
    """95% interval for median(before) / median(after); each side needs two positive values or more.

    It is built from order statistics, after Price and Bonett, so it assumes no distribution and spikes do not move it.
    """
    error = sqrt(_variance_of_log_median(before) + _variance_of_log_median(after))
    quantile = _NORMAL.inv_cdf(0.975) + 4 / (len(before) + len(after) - 2)  # few steps give a rough variance
    ratio = median(before) / median(after)
    return ratio * exp(-quantile * error), ratio * exp(quantile * error)


def _variance_of_log_median(values: Sequence[int]) -> float:
    ordered, count = sorted(values), len(values)
    rank = max(1, round((count + 1) / 2 - sqrt(count)))
    width = 2.0 if count > 200 else _NORMAL.inv_cdf(1 - sum(comb(count, below) for below in range(rank)) / 2**count)
    return (log(ordered[-rank] / ordered[rank - 1]) / (2 * width)) ** 2

"""How a threshold is declared: beside the code that applies it."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

Limits = Mapping[str, float]  # the user's values, by key


class Threshold(NamedTuple):
    """A key of `[tool.traceql.thresholds]`. Call it with the user's values to get the one in force."""

    key: str
    default: float
    meaning: str
    kind: Literal["share", "count", "amount"] = "share"

    def __call__(self, limits: Limits) -> float:
        return limits.get(self.key, self.default)

"""Labels that carry the lowest and the highest index on which each element can depend.

Where labels meet, a walk keeps the largest. So an index i is sent along two channels: as i + 1,
whose largest gives the highest index, and as `_TOP` - i, whose largest gives the lowest. `encode`
turns indices into such labels, and `decode` turns the labels that a walk leaves into a `Span`.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from remarg.proof.walk import Labels

_TOP = np.int32(2**31 - 1)  # the largest label


class Span(NamedTuple):
    """The ends of each element's range of indices; where none reaches it, `high` is -1."""

    low: np.ndarray
    high: np.ndarray

    @property
    def mixed(self) -> np.ndarray:
        """Which elements can depend on more than one index."""
        return self.low < self.high


_UNREACHED = Span(np.asarray(_TOP), np.asarray(-1, np.int32))


def encode(index: np.ndarray, key: Hashable = None) -> Labels:
    """Return the labels of an array of indices, under a key that tells it from other such."""
    return {(key, "low"): np.asarray(_TOP - index), (key, "high"): np.asarray(index + 1)}


def decode(labels: Labels, key: Hashable = None) -> Span:
    """Return the span of the indices that were encoded under a key."""
    if (key, "high") not in labels:
        return _UNREACHED
    return Span(_TOP - labels[key, "low"], labels[key, "high"] - 1)

"""Divides a source's records into those for training and those for validation."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe._core import Error


def held_out(count: int, share: float, labels: NDArray[Any] | None) -> NDArray[np.bool_]:
    """Marks a share of the records, and about that share of each class. No seed changes it."""
    if not 0 < share < 1:
        raise Error(f"validation is a share above 0 and below 1, not {share:g}")
    wanted = round(share * count)
    if not 0 < wanted < count:
        raise Error(f"{count} records are too few to hold {share:.0%} of them out for validation")
    order = np.random.RandomState(0).permutation(count)  # its stream never changes
    if labels is not None:
        order = order[np.argsort(labels[order], kind="stable")]
    marks = np.zeros(count, bool)
    marks[order[(2 * np.arange(wanted) + 1) * count // (2 * wanted)]] = True
    return marks

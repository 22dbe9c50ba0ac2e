"""The seeds that nets take their weights, shuffling and augmentation from."""

import random

_source = random.Random()


def set_random_seed(seed: int) -> None:
    """Make the nets and solvers that are created from now on repeatable."""
    _source.seed(int(seed))


def next_seed() -> int:
    return _source.getrandbits(64)

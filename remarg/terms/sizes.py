"""The lengths to which a table's axes are padded.

Compiled code is specialised to its arrays' shapes, and takes up to a second to make and megabytes
to keep. So each function here maps the length of an axis to one of a few, which data of like size
then share.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

type Size = Callable[[int], int]

_SPLIT_FROM = 10_000  # XLA shares longer loops among threads, and an odd one then runs far slower
_LONG = 2**15  # past this length, padded rows cost more than a compilation now and then
# Lengths in each doubling. Short arrays cost mostly overhead, so they can bear more padding.
_FEW_STEPS, _STEPS, _FEW_BELOW = 2, 4, 512
_BATCH_STEPS = 16  # the same for batches, whose padding is paid for many times over
_LEAST = 16
_SHORT = 4096  # elements; parts below this all take the same time
_PART_STEP = 16  # parts share a multiple of this, which fills whole vectors


def even(length: int) -> int:
    """Pad no more than speed needs."""
    return length + (length % 2 if length >= _SPLIT_FROM else 0)


def rounded(length: int) -> int:
    """Round up to the next of a few lengths. One padded row is always added, so all look alike."""
    steps = _FEW_STEPS if length < _FEW_BELOW else _STEPS
    step = max(2 ** length.bit_length() // (2 * steps), 2)
    return even(length) if length >= _LONG else (length // step + 1) * step


def doubled(length: int) -> int:
    """Round up to a power of two, for a small table whose size is left to chance."""
    return max(2 ** length.bit_length(), _LEAST)


def _looked_up(sizes: Mapping[int, int], length: int) -> int:
    return sizes.get(length) or rounded(length)


def shared(lengths: Sequence[Sequence[int]]) -> list[Size]:
    """Return sizes that give one shape to tables with these axes, and to other tables like them."""
    longest = [max(column) for column in zip(*lengths, strict=True)]
    steps = [max(2 ** length.bit_length() // (2 * _BATCH_STEPS), 2) for length in longest]
    padded = [(length // step + 1) * step for length, step in zip(longest, steps, strict=True)]
    return [partial(_looked_up, dict(zip(own, padded, strict=True))) for own in lengths]


def matched(lengths: Sequence[Sequence[int]]) -> list[Size]:
    """Return sizes for parts with these axes, that give one shape to those within a factor of 2."""
    groups = defaultdict(list)
    leaders: dict[int, int] = {}
    for i in sorted(range(len(lengths)), key=lambda i: -sum(lengths[i])):
        form, bulk = len(lengths[i]), max(sum(lengths[i]), _SHORT)
        if 2 * bulk < leaders.setdefault(form, bulk):
            leaders[form] = bulk
        groups[form, leaders[form]].append(i)
    sizes: list[dict[int, int]] = [{} for _ in lengths]
    for group in groups.values():
        for column in zip(*(lengths[i] for i in group), strict=True):
            shared = (max(column) // _PART_STEP + 1) * _PART_STEP
            for i, length in zip(group, column, strict=True) if min(column) < max(column) else ():
                sizes[i][length] = max(sizes[i].get(length, 0), shared)
    return [partial(_looked_up, own) for own in sizes]

"""A long table's subjects, dealt into batches of one shape.

The batches share their compiled code, fit the cache better than the whole does, and can run on
several cores. Since the subjects are dealt in turn, each batch is also a systematic sample of them.
`dealt` takes the row sets of a table and the nodes of an integral, and gives each batch's subjects
and its table.
"""

import numpy as np

from remarg.backend.processes import in_threads
from remarg.terms import sizes
from remarg.terms.row_sets import RowSets
from remarg.terms.subsets import take
from remarg.terms.table import TermTable

# A batch's work, as the elements of the largest term times the nodes. With less, Python's share of
# an evaluation would undo the gain. An integral with few nodes costs as much in other steps.
_LEAST_WORK, _LEAST_NODES = 720_000, 15
_LEAST_ELEMENTS = 12_000  # the same for the rules of a search, which have few nodes
_LEAST_SUBJECTS = 300  # in a batch, so that it is a fair sample
_FEWEST, _MOST = 8, 16  # a sample must be a small share; each batch costs a plan of its own
_MOST_PADDING = 1.25  # the longest batch over the average one


def dealt(sets: RowSets, nodes: int) -> list[tuple[np.ndarray, TermTable]]:
    """Return each batch's subjects and table, or nothing if the table is better left whole."""
    table = sets.table
    elements = max((table.graph.size(table.terms[i].var) for i in sets.terms), default=0)
    work = elements * max(nodes, _LEAST_NODES)
    shares = work // _LEAST_WORK, elements // _LEAST_ELEMENTS, table.subjects // _LEAST_SUBJECTS
    count = min(*shares, _MOST)
    if count < _FEWEST:
        return []
    count = 2 ** (count.bit_length() - 1)  # which any usual number of cores divides
    axes = [np.arange(table.subjects), *sets.subjects.values()]
    lengths = np.array([np.bincount(s[s >= 0] % count, minlength=count) for s in axes])
    if np.any(lengths.max(axis=1) > _MOST_PADDING * lengths.mean(axis=1)):
        return []
    subjects = [np.arange(first, table.subjects, count) for first in range(count)]
    pairs = zip(subjects, sizes.shared(lengths.T.tolist()), strict=True)
    return in_threads(lambda pair: (pair[0], take(sets, *pair)), pairs)

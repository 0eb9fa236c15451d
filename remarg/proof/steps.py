"""Which steps of a chain each array element reads.

`StepWalk` takes a graph and the steps of some arrays of states. It follows them, but not back into
whatever computed those arrays, so a state that a recursion yields stands for its own step alone.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from remarg.ir.graph import Graph, Op, Var
from remarg.proof import spans
from remarg.proof.spans import Span
from remarg.proof.walk import Labels, Walk


class StepWalk(Walk):
    """Follows the steps of some variables to some outputs.

    Parameters
    ----------
    steps
        The first and the last step on which each element of each of those variables depends.
    watched
        Other variables, whose readers `reads` tells.
    """

    def __init__(
        self, graph: Graph, steps: Mapping[Var, Span], watched: Collection[Var], outputs: list[Var]
    ) -> None:
        seeds: dict[Var, Labels] = {var: {var: np.ones((), np.int32)} for var in watched}
        for var, (low, high) in steps.items():
            ends = zip(spans.encode(low).items(), spans.encode(high).values(), strict=True)
            seeds[var] = {channel: np.maximum(a, b) for (channel, a), b in ends}
        for var, labels in seeds.items():
            seeds[var] = {c: np.broadcast_to(a, graph.shapes[var]) for c, a in labels.items()}
        self._top, self._cut = graph, list(steps)
        super().__init__(graph, seeds, outputs)

    def _steps(self, graph: Graph, outputs: Sequence[Var]) -> Sequence[Op]:
        return graph.needed(outputs, self._cut if graph is self._top else ())

    def last(self, var: Var) -> np.ndarray:
        """Return the last step that each element reads, or -1."""
        return np.broadcast_to(spans.decode(self.labels(var)).high, self._top.shapes[var])

    def lag(self, var: Var) -> np.ndarray:
        """Return how many steps before that each element reads too."""
        low, high = spans.decode(self.labels(var))
        return np.broadcast_to(np.maximum(high - low, 0), self._top.shapes[var])

    def reads(self, var: Var, watched: Var) -> np.ndarray:
        """Tell which elements depend on a watched variable."""
        return np.broadcast_to(self.labels(var).get(watched, 0), self._top.shapes[var]) > 0

"""What a fitter sees: a smooth function of one vector, on a rule of its choice."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from remarg.integrate.rule import Rule
from remarg.likelihood.total import Point


class Objective(Protocol):
    """A function to maximise.

    Attributes
    ----------
    rules
        Rules in order of cost. The last is verified.
    size
        The number of independent pieces of information, roughly.
    """

    rules: Sequence[Rule]
    size: int

    def __call__(
        self, z: np.ndarray, rule: Rule, near: Point | None = None, gradient: bool = True
    ) -> Point: ...

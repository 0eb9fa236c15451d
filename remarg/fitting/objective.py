"""The function that a search maximises, and what is known about its coordinates.

An `Objective` is made from a `Total`. It takes the unconstrained parameters and a rule, and gives a
`Point`: the value and the gradient there.
"""

from collections.abc import Sequence
from math import prod

import numpy as np
from tqdm.auto import tqdm

from remarg.errors import FitError
from remarg.fitting.restricted import Restricted
from remarg.integrate.rule import Rule
from remarg.likelihood import form
from remarg.likelihood.total import Point, Total

MOST_NAMED = 8  # parameters in one message, which must stay readable
_MOST_PARAMETERS = 2000  # the curvature is a dense matrix, and each column costs a gradient
_BOUNDED_STEP = 0.02  # on a log or logit scale
_LARGE = 500  # the size from which a log likelihood is nearly quadratic over a few standard errors


class Objective:
    """A log likelihood or log posterior or, given coefficients in `reml`, a REML criterion.

    Attributes
    ----------
    rules
        In order of cost. The last is verified.
    size, is_large
        The number of people, or of units in a crossed design; and whether those are so many that
        the objective is nearly quadratic.
    bounded
        Which coordinates are on a log or logit scale, through a constraint or in the model itself.
    longest_steps
        For each coordinate, the longest step of a difference over which the curvature holds.
    costly, ceiling
        The coordinates that make an evaluation dearer as they grow, and the value past which they
        count as out of bounds, until a search has a reason to raise it.
    bar
        A progress bar that counts the evaluations, if one is wanted.
    """

    def __init__(self, total: Total, reml: Sequence[str] = ()) -> None:
        self.reml = reml
        self.total, self.space, self.part = total, total.space, total.parts[0]
        if (count := len(self.space.sites)) > _MOST_PARAMETERS:
            largest, _ = max(self.space.layout, key=lambda entry: prod(entry[1]))
            raise FitError(
                f"The model has {count:,} parameters, most in {largest!r}, and the limit is "
                f"{_MOST_PARAMETERS:,}. Integrate that site out too, or use numpyro's own NUTS or "
                "SVI."
            )
        self.rules, self.size, self.is_large = total.rules, total.size, total.size >= _LARGE
        logs = np.isin(self.space.sites, form.log_scales(self.part))
        self.bounded = self.space.bounded(self.part) | logs
        self.longest_steps = np.where(self.bounded, _BOUNDED_STEP, np.inf)
        self.restricted = Restricted(total, np.isin(self.space.sites, reml)) if reml else None
        self.costly = np.isin(self.space.sites, form.count_parameters(self.part))
        self.ceiling = np.inf
        self.bar: tqdm | None = None

    def __call__(
        self, z: np.ndarray, rule: Rule, near: Point | None = None, gradient: bool = True
    ) -> Point:
        """Evaluate at `z`. The integrators start from what they found at the point `near`."""
        if np.any(z[self.costly] > self.ceiling):
            return Point.outside(z)
        point = (self.restricted or self.total)(z, rule, near, gradient)
        if self.bar is not None:
            self.bar.set_postfix_str(f"log likelihood {point.log_likelihood:.3f}", refresh=False)
            self.bar.update()
        return point

    @property
    def axes(self) -> np.ndarray:
        """A first guess at a root of the covariance: standard errors of 1 / sqrt(size)."""
        return np.eye(len(self.bounded)) / np.sqrt(self.size)

    @property
    def has_hessian(self) -> bool:
        """Whether its Hessian is that of `total`, and can be had in one pass."""
        return self.restricted is None and self.total.has_hessian

    def quartic(self, z: np.ndarray) -> np.ndarray:
        """Flag the coordinates in which the objective may lack curvature, and yet fall away."""
        return np.zeros(len(z), bool)

    def rules_from(self, rule: Rule) -> Sequence[Rule]:
        """Return a rule and all that are finer."""
        return self.rules[self.rules.index(rule) :]

    def describe(self, which: np.ndarray) -> str:
        """Name the flagged coordinates in a message."""
        labels: list[str] = []
        for name, shape in self.space.layout:
            elementwise = shape == self.part.sites[name].shape
            labels += self.part.naming.elements(name) if elementwise else [name] * prod(shape)
        names = list(dict.fromkeys(np.array(labels)[which]))
        more = len(names) - MOST_NAMED
        return ", ".join(names[:MOST_NAMED]) + (f" and {more} more" if more > 0 else "")

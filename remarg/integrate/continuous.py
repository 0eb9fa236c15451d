"""What the integrators of continuous coordinates share: finding where each unit's integrand is.

From a task, `Continuous.find_extent` gives the modes and the reach, on which a subclass places its
nodes.
"""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.backend import unrolled
from remarg.integrate import curvature
from remarg.integrate.extent import ModesAndExtent, find_extent
from remarg.integrate.integrator import Flag, Integrable, Task, pick
from remarg.integrate.mode_search import START, NewtonStep, find_modes
from remarg.integrate.node_sums import GridIntegrator
from remarg.integrate.probes import Peak
from remarg.ir.pytree import record, static
from remarg.ir.types import Scalar

_USUAL_NODES = 15  # along each coordinate
_MARGIN = 5  # how much lower than the tolerance, in logs, the neglected tails must be
# Squared distances from the mode, in sds: near enough to place a rule, to report the mode, and to
# report it where the curvature comes from differences.
NEAR_MODE, _AT_MODE, _AT_OUTER_MODE = 1e-3, 1e-7, 1e-4


@record
class Continuous(GridIntegrator):
    """An integrator that places its nodes about each unit's mode.

    Attributes
    ----------
    joint_dim
        The continuous coordinates of all integrators in the chain, whose nodes multiply.
    reverse_only
        Whether the integrand lacks a forward-mode derivative.
    concave
        Whether the log integrand is proved concave, so that there is no second mode to look for.
    """

    joint_dim: int = static()
    reverse_only: bool = static()
    concave: bool = static()

    @property
    def cost(self) -> int:
        return _USUAL_NODES ** min(self.dim, 3)

    @property
    def sees_all_mass(self) -> bool:
        return self.concave

    @property
    def tightening(self) -> float:
        # Heavy tails need more nodes than a refined level has; then only `tol` changes the step.
        return 10.0 if self.joint_dim <= 2 else 1.0

    def start(self) -> np.ndarray:
        return np.full((self.dim, self.size), START)

    def _find_peak(self, task: Task, start: Array, tolerance: Scalar) -> Peak:
        def examine(x: Array, root: Array) -> NewtonStep:
            if task.innermost and not self.reverse_only:
                value, gradient, gaussian = curvature.exact(task.log_density, x, False, frozen=True)
            else:  # an inner integral or an ODE has only a first derivative
                density, sds = task.heavy(task.log_density), unrolled.diagonal(root)
                value, gradient, gaussian = curvature.differenced(density, x, sds)
            return NewtonStep(value, *gaussian.newton(gradient), gaussian.definite, gaussian.root)

        identity = jnp.broadcast_to(jnp.eye(self.dim)[..., None], (self.dim, *start.shape))
        few = task.stragglers if self.concave else 0  # a second search must not be cut short
        centre, last, _ = find_modes(examine, start, self.size, tolerance, identity, stragglers=few)
        assert last.root is not None
        log_volume = unrolled.total(jnp.log(unrolled.diagonal(last.root)))
        return Peak(centre, last.root, log_volume, last.value)

    def depth(self, task: Task) -> Array:
        """Return how far below its peak the log integrand no longer matters."""
        return pick(task.settings.verify, _MARGIN - jnp.log(task.tol), 1.0)

    def find_extent(self, task: Task, reach: Flag, tolerance: Scalar = NEAR_MODE) -> ModesAndExtent:
        """Return the modes and, if it is wanted or they are to be verified, the `reach`."""
        start = jnp.full((self.dim, self.size), START) if task.start is None else task.start
        thorough = not self.concave and task.settings.verify
        find_peak = partial(self._find_peak, task, tolerance=tolerance)
        return find_extent(task, find_peak, start, self.depth(task), reach, thorough)

    def mode(self, task: Task, peaked: Integrable) -> Array:
        tolerance = _AT_MODE if task.innermost else _AT_OUTER_MODE
        unproved = replace(self, concave=False)  # the proof was of the integrand, not of `peaked`
        return unproved.find_extent(replace(task, integrand=peaked), False, tolerance).peak.centre

"""What the integrators of continuous coordinates share: finding where each unit's integrand is."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from remarg.backend import unrolled
from remarg.integrate import curvature
from remarg.integrate.extent import ModesAndExtent, find_extent
from remarg.integrate.integrator import Integrable, Task, pick
from remarg.integrate.mode_search import START, Local, find_modes
from remarg.integrate.node_sums import GridIntegrator
from remarg.integrate.probes import Peak
from remarg.ir.pytree import record, static

_USUAL_NODES = 15  # along each coordinate
_MARGIN = 5  # how much lower than the tolerance, in logs, the neglected tails must be
PLACED = 1e-3  # the squared distance from the mode, in sds, that is near enough to place a rule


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

    def ascend(self, task: Task, start: Array, tolerance: Any) -> Peak:
        def look(x: Array, root: Array) -> Local:
            if task.innermost and not self.reverse_only:
                value, gradient, shape = curvature.exact(task.log_density, x, False, frozen=True)
            else:
                width = unrolled.diagonal(root)
                value, gradient, shape = curvature.differenced(
                    task.heavy(task.log_density), x, width
                )
            return Local(value, *shape.newton(gradient), shape.definite, shape.root)

        unit = jnp.broadcast_to(jnp.eye(self.dim)[..., None], (self.dim, *start.shape))

        centre, local, _ = find_modes(look, start, self.size, tolerance, unit)
        height, root = local.value, local.kept
        return Peak(centre, root, unrolled.total(jnp.log(unrolled.diagonal(root))), height)

    def depth(self, task: Task) -> Array:
        """Return how far below its peak the log integrand no longer matters."""
        return pick(task.settings.verify, _MARGIN - jnp.log(task.tol), 1.0)

    def find_extent(self, task: Task, wanted: Any, tolerance: Any = PLACED) -> ModesAndExtent:
        start = jnp.full((self.dim, self.size), START) if task.start is None else task.start
        return find_extent(
            task,
            lambda x: self.ascend(task, x, tolerance),
            start,
            self.depth(task),
            wanted,
            not self.concave and task.settings.verify,
        )

    def mode(self, task: Task, peaked: Integrable) -> Array:
        tolerance = 1e-7 if task.innermost else 1e-4
        unproved = replace(self, concave=False)
        return unproved.find_extent(replace(task, integrand=peaked), False, tolerance).peak.centre

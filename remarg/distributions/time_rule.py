"""A fixed quadrature rule over a span of time, for hazards that may be singular at zero.

Write ``t = stop * exp(-s)``. A power ``t ** (k - 1)`` then becomes the smooth ``exp(-k * s)``
whatever the unit of time, but a small ``k`` needs a long range of ``s``. A second change of
variable, ``s = GRADING * expm1(y)``, keeps most nodes near ``stop``, where the rest of the
hazard varies, and Gauss-Legendre is applied in ``y``.

`TimeRule.place` takes the limits of an integral, and returns its nodes and log weights.
"""

from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

# Of the values from 0.1 to 2, those from 1 up are best for a power times exp(linear in t).
GRADING = 1.5
# The rule that measures another's error must be so much finer that its own error does not count.
_MORE_PANELS, _MORE_DEPTH = 16, 4


@dataclass(frozen=True)
class TimeRule:
    """Composite Gauss-Legendre in graded log time.

    Attributes
    ----------
    nodes : int
        Nodes in each panel.
    panels : int
        Panels between one break and the next.
    depth : float
        Times below ``stop * exp(-depth)`` are left out. For a Weibull shape ``k`` they hold a
        fraction ``exp(-k * depth)`` of the integral: 3e-10 at ``k = 0.2`` by default.
    """

    nodes: int
    panels: int = 1
    depth: float = 110.0

    def refined(self) -> TimeRule:
        """Return a rule with many more nodes, which also reaches much closer to zero."""
        return TimeRule(self.nodes, _MORE_PANELS * self.panels, _MORE_DEPTH * self.depth)

    def place(
        self, start: jax.Array, stop: jax.Array, breaks: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Return times and log weights for the integral from ``start`` to ``stop``.

        Parameters
        ----------
        start, stop : Array
            The limits, of one shape. Where ``stop <= start`` every weight is zero.
        breaks : Array, optional
            Increasing times on the last axis. Each piece between them gets the whole rule.

        Returns
        -------
        times, log_weights : Array, shape (node,) + stop.shape
            Every time is positive, and strictly inside its piece unless that is empty.
        """
        if breaks is None:
            return self._place_in_piece(start, stop)
        breaks = jnp.moveaxis(jnp.broadcast_to(breaks, stop.shape + breaks.shape[-1:]), -1, 0)
        inner = jnp.where(breaks >= stop, stop, jnp.where(breaks <= start, start, breaks))
        times, log_weights = self._place_in_piece(
            jnp.concatenate([start[None], inner]), jnp.concatenate([inner, stop[None]])
        )
        shape = (times.shape[0] * times.shape[1], *stop.shape)
        return times.reshape(shape), log_weights.reshape(shape)

    def _place_in_piece(self, start: jax.Array, stop: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, w = (a.reshape((-1,) + (1,) * stop.ndim) for a in _unit_rule(self.nodes, self.panels))
        empty = stop <= start
        stop = positive_time(stop)
        # Rows that take the other branch get a harmless start, so that gradients stay finite.
        truncated = start <= stop * np.exp(-self.depth)
        start = jnp.where(empty | truncated, stop / 2, start)
        log_span = jnp.where(truncated, self.depth, jnp.log1p((stop - start) / start))
        y_span = jnp.log1p(log_span / GRADING)
        y = y_span * x
        s = GRADING * jnp.expm1(y)
        # The Jacobian is |dt/ds| ds/dy dy/dx = t * GRADING * exp(y) * y_span.
        log_weights = np.log(GRADING * w) + jnp.log(y_span) + jnp.log(stop) + y - s
        return stop * jnp.exp(-s), jnp.where(empty, -jnp.inf, log_weights)


def positive_time(time: jax.Array) -> jax.Array:
    """Replace zero by a time at which a log hazard is finite, for terms that will be dropped."""
    return jnp.where(time <= 0, 1.0, time)


@cache
def _unit_rule(nodes: int, panels: int) -> tuple[np.ndarray, np.ndarray]:
    """Composite Gauss-Legendre on (0, 1)."""
    x, w = np.polynomial.legendre.leggauss(nodes)
    points = (np.arange(panels)[:, None] + (x + 1) / 2) / panels
    return points.ravel(), np.tile(w / (2 * panels), panels)

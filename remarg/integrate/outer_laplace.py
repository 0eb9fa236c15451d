"""The Gaussian that matches the smaller crossed factors, with the largest integrated out.

Write x for the smaller factors' coordinates, and F(x) for the log integral over the largest one's.
With s the gradient by x of the joint log density, Louis's (1982) identity gives

    ∇F = E[s],    -∇²F = -E[∇s] - Var[s],

over the law of the largest factor given x. The means are sums over a `SmallRule`. Var[s] is taken
to be the part B'A⁻¹B that a regression on the rule's features explains, where A is their covariance
and B their covariance with s. So -∇²F is a Schur complement, as in `bordered.py`.

A point is an array of shape (place in the border, block).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import logsumexp

from remarg.backend.hybrid_jit import kernel
from remarg.integrate import bordered
from remarg.integrate.bordered import Derivatives, Design, Points
from remarg.integrate.integrator import Flag, Task
from remarg.integrate.mode_search import START, NewtonStep, find_modes
from remarg.integrate.small_rules import Nodes, SmallRule
from remarg.ir.pytree import record

_RIDGE = 1e-10  # added to the features' variances, which are 0 where a unit's state is certain
_AT_MODE = 1e-5  # squared sds, before two more Newton steps
_FEW_ENTRIES = 50_000  # of the matrices; on so few, numpy is quicker than compiling
_MARGIN = 3  # how far below the tolerance, in logs, the mass of a second mode must be


class Gaussian(NamedTuple):
    """Each block's mode, the transpose of a root of its covariance, and the root's log volume.

    The roots have the blocks on their first axis, where matrix products want them.
    """

    mode: Array
    root: Array
    log_volume: Array

    def colour(self, z: Array) -> Array:
        return jnp.einsum("bji,jb->ib", self.root, z)

    def whiten(self, gradient: Array) -> Array:
        return jnp.einsum("bji,ib->jb", self.root, gradient)


@record
class OuterLaplace:
    """`design` has the smaller factors first, and then the features of `small` as its main one."""

    design: Design
    small: SmallRule

    def _heavy[T](self, function: Callable[..., T]) -> Callable[..., T]:
        """Mark a function of the matrices for compiling, unless they are small."""
        return kernel(function) if self.design.entries > _FEW_ENTRIES else function

    def by_factor(self, x: Array) -> Points:
        """Return a point as the integrand takes it."""
        return tuple(x.T[self.design.cells(f)] for f in self.design.others)

    def _log_integral(self, task: Task, x: Array, nodes: Nodes) -> tuple[Array, Array]:
        """Return F, and each node's share of its unit's sum. A vacant place is standard normal."""
        point = self.by_factor(x)
        heights = nodes.heights(task, point)
        units = logsumexp(heights, axis=0)
        vacant = jnp.sum(self.design.vacant.T * x * x, axis=0) / 2
        value = task.integrand.log_density((point,)) + task.lift(units) - vacant
        return value, jnp.exp(heights - units)

    def _derivatives(self, task: Task, x: Points, node: tuple[Array, ...]) -> tuple[list, Any]:
        """Return the owners and the derivatives by x of the terms of the node's last integrator."""

        def terms(x: Points) -> Any:
            found = task.integrand.terms((x, *node))
            return [t for t in found if any(owner is not None for owner in t[1][: len(x)])]

        derivatives = bordered.term_derivatives(terms, x, self.design.dims[:-1])
        return [owners for _, owners in terms(x)], list(zip(*derivatives, strict=True))

    def _expected(self, task: Task, x: Points, nodes: Nodes, shares: Array) -> list[Derivatives]:
        """Return E[s], E[∇s], A and B, as the derivatives of terms."""
        main, dims = self.design.main, self.design.dims[:-1]
        features = self.small.features[..., None]
        features = features - jnp.sum(shares[:, None] * features, axis=0)
        weights = jnp.concatenate([shares[:, None], shares[:, None] * features], axis=1)
        covariance = jnp.sum(weights[:, 1:, None] * features[:, None], axis=0)
        covariance += _RIDGE * np.eye(len(covariance))[..., None]

        def weighted(node: tuple[Array, ...], weight: Array) -> list[tuple[Array, Array]]:
            found = []
            for owners, (first, second) in zip(*self._derivatives(task, x, node), strict=True):
                by_row = weight[:, jnp.maximum(owners[main], 0)]
                found.append((by_row[:, None] * first, by_row[0] * second))
            return found

        totals, node = nodes.add_up(weighted, weights), tuple(a[0] for a in nodes.points)
        units = (*[None] * main, jnp.arange(shares.shape[1]))
        terms = [Derivatives(units, {}, {(main, main): -covariance})]
        for owners, (first, second) in zip(
            self._derivatives(task, x, node)[0], totals, strict=True
        ):
            term = Derivatives.of(owners, first[0], second, dims)
            cross = jnp.split(first[1:], np.cumsum(dims)[:-1], axis=1)
            pairs = {(main, f): block for f, block in enumerate(cross)}
            terms.append(term._replace(second={**term.second, **pairs}))
        for owners, (first, second) in zip(*self._derivatives(task, x, ()), strict=True):
            terms.append(Derivatives.of(owners[:main], first, second, dims))
        return terms

    def _examine(self, task: Task, x: Array, nodes: Nodes) -> tuple[Array, Array, Gaussian, Array]:
        """Return F, its gradient, the Gaussian with its curvature, and whether that is definite."""
        design = self.design
        value, shares = self._log_integral(task, x, nodes)
        terms = self._expected(task, self.by_factor(x), nodes, shares)
        gradients, matrix = bordered.assemble(design, terms)
        gradient = -design.vacant * x.T
        for f in design.others:
            gradient = gradient.at[design.cells(f)].add(gradients[f])
        identity = jnp.broadcast_to(jnp.eye(len(x)), matrix.factor.shape)
        root = solve_triangular(matrix.factor, identity, lower=True)
        log_volume = -jnp.sum(jnp.log(jnp.diagonal(matrix.factor, axis1=1, axis2=2)), axis=1)
        return value, gradient.T, Gaussian(x, root, log_volume), matrix.definite

    def _search(self, task: Task, start: Array) -> tuple[Gaussian, Array]:
        """Return the Gaussian near each block's mode, and its log mass, or -inf on failure."""

        def examine(x: Array, _: Array) -> NewtonStep:
            nodes = self.small(task, self.by_factor(x))
            return self._heavy(newton)(x, nodes)

        def newton(x: Array, nodes: Nodes) -> NewtonStep:
            value, gradient, gaussian, definite = self._examine(task, x, nodes)
            z = gaussian.whiten(gradient)
            step = gaussian.colour(z)
            length = jnp.max(jnp.abs(step), axis=0)
            return NewtonStep(value, step, jnp.sum(z * z, 0), length, definite, gaussian.root.T)

        width, size = start.shape
        root = jnp.zeros((width, width, size))
        # The gradient holds the small rule's nodes fixed, and the value does not. So within about
        # an sd of the mode in each coordinate, the two may disagree on which way is up.
        near, last, found = find_modes(examine, start, size, _AT_MODE, root, blurred=width)
        assert last.root is not None
        log_volume = jnp.sum(jnp.log(last.root[np.diag_indices(width)]), axis=0)
        mass = jnp.where(found, last.value + log_volume, -jnp.inf)
        return Gaussian(near, last.root.T, log_volume), mass

    def main_mode(self, task: Task, thorough: Flag) -> tuple[Gaussian, Array]:
        """Return the Gaussian near each block's mode, and whether there is just one that matters.

        If `thorough`, search again from its mirror image in the prior's centre. That finds the
        second mode of a product of two effects, whose signs can change together.
        """
        size, width = self.design.border_shape
        start = jnp.full((width, size), START) if task.start is None else task.start
        if thorough is False:
            gaussian, mass = self._search(task, start)
            return gaussian, mass > -jnp.inf

        def again(i: Array, state: tuple[Gaussian, Array, Array]) -> tuple[Gaussian, Array, Array]:
            old, old_mass, _ = state
            new, mass = self._search(task, jnp.where(i == 0, start, -old.mode))
            sds = jnp.sqrt(jnp.sum(old.root**2, axis=1)).T
            apart = (i == 0) | jnp.any(jnp.abs(new.mode - old.mode) > sds, axis=0)
            rival = apart & (jnp.abs(mass - old_mass) < _MARGIN - jnp.log(task.tol))
            swap = (i == 0) | (apart & (mass > old_mass))
            flags = Gaussian(swap, swap[:, None, None], swap), swap
            new, mass = jax.tree.map(jnp.where, flags, (new, mass), (old, old_mass))
            return new, mass, rival

        zeros = jnp.zeros(size)
        blank = Gaussian(start, jnp.zeros((size, width, width)), zeros), zeros - jnp.inf, zeros > 0
        gaussian, mass, rival = lax.fori_loop(0, jnp.where(thorough, 2, 1), again, blank)
        return gaussian, (mass > -jnp.inf) & ~rival

    def mean(self, task: Task, near: Gaussian, nodes: Nodes) -> Array:
        """Return the mean less the mode, in sds. To first order it is the log volume's gradient."""

        def log_volume(x: Array) -> Array:
            return self._examine(task, x, nodes)[2].log_volume.sum()

        return self._heavy(lambda x: near.whiten(jax.grad(log_volume)(x)))(near.mode)

    def last_step(self, task: Task, near: Gaussian, nodes: Nodes) -> Gaussian:
        """Take one more Newton step, whose derivative by the parameters is that of the mode."""

        def step(task: Task) -> Gaussian:
            gradient = jax.grad(lambda x: self._log_integral(task, x, nodes)[0].sum())(near.mode)
            return self._examine(task, near.mode + near.colour(near.whiten(gradient)), nodes)[2]

        return self._heavy(step)(task)

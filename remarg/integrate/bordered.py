"""The curvature of several grouping factors together.

The largest factor's part of the Hessian, A, is block diagonal. The other factors form a dense
border, one for each subject: with B between the two and C within the border, the determinant and
the Newton step need only A's blocks and the Schur complement C - B'A⁻¹B. `Design` says where each
coordinate lies, and `examine` returns the gradient and the factorised Hessian at a point.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from remarg.backend import unrolled
from remarg.errors import StructureError
from remarg.ir.pytree import record, static
from remarg.ir.types import AnyArray

WIDEST_BORDER = 3000  # effects; the dense Cholesky factor takes time as the cube of this
MOST_ENTRIES = 60_000_000  # of the matrices, half a gigabyte for each copy
Points = tuple[Array, ...]
Terms = Callable[[Points], list[tuple[Array, tuple[Array | None, ...]]]]


def _rank_within(group: np.ndarray) -> np.ndarray:
    order = np.argsort(group, kind="stable")
    rank = np.empty(len(group), int)
    rank[order] = np.arange(len(group)) - np.searchsorted(group[order], group[order])
    return rank


def _entries(main: int, subjects: int, width: int) -> int:
    """Return the size of the matrices, for a main factor with so many coordinates in all."""
    return width * (main + 3 * subjects * width)


@record
class Design:
    """Where each factor's coordinates sit in the bordered matrix.

    Attributes
    ----------
    main
        The factor that is block diagonal.
    subject, place
        Per factor, each unit's subject, and the border position of its first coordinate.
    vacant
        Border positions that a subject does not fill.
    tiles, tile_subject
        The main factor's units in equal groups of one subject, padded with an index past the end.
    """

    dims: tuple[int, ...] = static()
    main: int = static()
    subject: tuple[np.ndarray, ...]
    place: tuple[Any, ...]
    vacant: np.ndarray
    tiles: np.ndarray
    tile_subject: np.ndarray

    @classmethod
    def of(
        cls, dims: Sequence[int], subject: Sequence[np.ndarray], subjects: int, main: int
    ) -> Design:
        filled, place = np.zeros(subjects, int), []
        for f, (dim, owner) in enumerate(zip(dims, subject, strict=True)):
            place.append(None if f == main else filled[owner] + dim * _rank_within(owner))
            filled = filled + (f != main) * dim * np.bincount(owner, minlength=subjects)
        width, owner = int(filled.max()), subject[main]
        entries = _entries(len(owner) * dims[main], subjects, width)
        if width > WIDEST_BORDER or entries > MOST_ENTRIES:
            raise StructureError(
                "This design is past the size limit for several grouping factors: one block holds "
                f"{width:,} effects outside the largest factor (at most {WIDEST_BORDER:,}), and "
                f"the matrices need {entries:,} entries (at most {MOST_ENTRIES:,}). Integrate out "
                "the largest factor alone, and sample the others with remarg.nuts."
            )
        length = -(-len(owner) // subjects)
        counts, rank = -(-np.bincount(owner, minlength=subjects) // length), _rank_within(owner)
        tiles = np.full((counts.sum(), length), len(owner))
        tiles[(np.cumsum(counts) - counts)[owner] + rank // length, rank % length] = range(
            len(owner)
        )
        vacant = (np.arange(width) >= filled[:, None]).astype(float)
        tile_subject = np.repeat(np.arange(subjects), counts)
        return cls(tuple(dims), main, tuple(subject), tuple(place), vacant, tiles, tile_subject)

    @property
    def border_shape(self) -> tuple[int, ...]:
        """The number of subjects, and of places in the widest one's border."""
        return self.vacant.shape

    @property
    def entries(self) -> int:
        return _entries(len(self.subject[self.main]) * self.dims[self.main], *self.border_shape)

    @property
    def filled(self) -> AnyArray:
        """How many places of the border each subject fills, or 1 if none."""
        return (1 - self.vacant).sum(axis=1).clip(1)

    @property
    def others(self) -> list[int]:
        return [f for f in range(len(self.dims)) if f != self.main]

    def cells(self, f: int) -> tuple[np.ndarray, Array]:
        """Index a (subject, position) array by a factor's (coordinate, unit)."""
        return self.subject[f], self.place[f] + jnp.arange(self.dims[f])[:, None]

    def by_subject(
        self, values: Array, f: int, how: Callable[..., Array] = jax.ops.segment_sum
    ) -> Array:
        return how(values, self.subject[f], len(self.vacant))


@record
class Bordered:
    """A root of the joint covariance, with the interface of `Curvature`."""

    design: Design
    root: Array
    coupling: Array
    factor: Array
    log_volume: Array
    definite: Array

    def colour(self, z: tuple[Array, Array]) -> Points:
        """Map standard normals, of the main factor and of the border, to a displacement."""
        design = self.design
        border = solve_triangular(self.factor, z[1][..., None], lower=True, trans=1)[..., 0]
        pulled = jnp.sum(self.coupling * border[design.subject[design.main]], axis=-1)
        main = unrolled.times(self.root, z[0] - pulled)
        return tuple(
            main if f == design.main else border[design.cells(f)] for f in range(len(design.dims))
        )

    def newton(self, gradient: Points) -> tuple[Points, Array, Array]:
        design = self.design
        main = unrolled.transposed_times(self.root, gradient[design.main])
        border = -design.by_subject(unrolled.total(self.coupling * main[..., None]), design.main)
        for f in design.others:
            border = border.at[design.cells(f)].add(gradient[f])
        border = solve_triangular(self.factor, border[..., None], lower=True)[..., 0]
        step = self.colour((main, border))
        decrement = design.by_subject(unrolled.total(main**2), design.main) + jnp.sum(border**2, -1)
        lengths = [
            design.by_subject(unrolled.largest(jnp.abs(part)), f, jax.ops.segment_max)
            for f, part in enumerate(step)
        ]
        return step, decrement, unrolled.largest(jnp.stack(lengths))


def term_derivatives(terms: Terms, x: Points, dims: Sequence[int]) -> tuple[Any, Any]:
    """Return each term's first and second derivatives by the coordinates of its own units.

    A term has one unit in each factor, so moving all units together moves only those.
    """
    starts = np.cumsum([0, *dims])

    def moved(s: Array) -> list[Array]:
        point = tuple(a + s[i:j, None] for a, i, j in zip(x, starts, starts[1:], strict=False))
        return [value for value, _ in terms(point)]

    def along(f: Callable) -> Callable:
        basis = jnp.eye(starts[-1])
        return lambda s: jax.vmap(lambda d: jax.jvp(f, (s,), (d,)), out_axes=(None, 0))(basis)

    (_, first), (_, second) = along(along(moved))(jnp.zeros(starts[-1]))
    return first, second


class Derivatives(NamedTuple):
    """A term's derivatives by the coordinates of its elements' own units.

    Attributes
    ----------
    owners
        By factor, each element's unit, or None if the term has none there.
    first, second
        By factor, and by pair of factors, with the elements on the last axis. Those by the main
        factor alone may be left out if they are zero.
    """

    owners: Sequence[Array | None]
    first: Mapping[int, Array]
    second: Mapping[tuple[int, int], Array]

    @classmethod
    def of(
        cls, owners: Sequence[Array | None], first: Array, second: Array, dims: Sequence[int]
    ) -> Derivatives:
        """Split the results of `term_derivatives` by factor."""
        spans = {f: slice(sum(dims[:f]), sum(dims[: f + 1])) for f in range(len(dims))}
        pairs = {(f, g): second[spans[f], spans[g]] for f in spans for g in spans}
        return cls(owners, {f: first[span] for f, span in spans.items()}, pairs)


def examine(design: Design, terms: Terms, x: Points) -> tuple[Points, Bordered]:
    """Return the gradient and the curvature at a point."""
    found = zip(terms(x), *term_derivatives(terms, x, design.dims), strict=True)
    split = [Derivatives.of(term[1], first, second, design.dims) for term, first, second in found]
    return assemble(design, split)


def assemble(design: Design, terms: Iterable[Derivatives]) -> tuple[Points, Bordered]:
    """Add up the terms' derivatives into the gradient and the curvature."""
    main, (subjects, width) = design.main, design.border_shape
    gradient = [jnp.zeros((d, len(s))) for d, s in zip(design.dims, design.subject, strict=True)]
    q, n = gradient[main].shape
    own, cross = jnp.zeros((q, q, n)), jnp.zeros((q, n, width))
    border = design.vacant[:, None] * jnp.eye(width)
    for owners, first, second in terms:
        present = {f: jnp.maximum(o, 0) for f, o in enumerate(owners) if o is not None}
        places = {f: design.cells(f)[1][:, present[f]] for f in design.others if f in present}
        for f, owner in present.items():
            if f in first:
                gradient[f] = gradient[f].at[:, owner].add(first[f])
            if f == main and (f, f) in second:
                own = own.at[..., owner].add(-second[f, f])
            for g, place in places.items():
                block = -second[f, g]
                if f == main:
                    cross = cross.at[:, owner, place].add(block)
                else:
                    border = border.at[design.subject[f][owner], places[f][:, None], place].add(
                        block
                    )
    root, log_volume, definite = unrolled.inverse_root(own)
    coupling = unrolled.total(root[..., None] * cross[:, None])
    tiled = coupling.at[:, design.tiles].get(mode="fill", fill_value=0)
    explained = jnp.einsum("qtui,qtuj->tij", tiled, tiled)
    factor = jnp.linalg.cholesky(
        border - jax.ops.segment_sum(explained, design.tile_subject, subjects)
    )
    pivots = jnp.diagonal(factor, axis1=1, axis2=2)
    sound = jnp.all(pivots > 0, axis=1)
    # Away from the mode the border may be indefinite; its diagonal still gives a way uphill.
    scale = jnp.sqrt(jnp.abs(jax.lax.stop_gradient(border)) + 1) * jnp.eye(width)
    factor = jnp.where(sound[:, None, None], factor, scale)
    log_volume = design.by_subject(log_volume, main) - jnp.sum(jnp.log(pivots), axis=1)
    definite = sound & (design.by_subject((~definite).astype(int), main) == 0)
    return tuple(gradient), Bordered(design, root, coupling, factor, log_volume, definite)

"""Rewrite a scan as steps on whole arrays, with time on their first axis.

When a scan's latent states are given, its carry is seldom a true recursion: it holds the state of
the step before, a counter, or something that the data decide. So each part of the carry is stacked
over time by itself. A part that does not read itself is a shifted array, and only one that does
keeps a scan of its own. The results are then the body mapped over time, in which the proof can see
which steps each element reads, at a cost that does not depend on their number.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from graphlib import TopologicalSorter

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.extend.core import Var as BodyVar
from scipy.sparse.csgraph import connected_components

from remarg.ir import jaxprs
from remarg.ir.graph import Graph, Op, Var
from remarg.ir.types import Params

type Atom = BodyVar | Literal
type Add = Callable[[Jaxpr, Sequence[Var]], list[Var]]  # copies a jaxpr into the graph


def is_every_step(graph: Graph, op: Op) -> bool:
    """Tell whether a gather is x[t] mapped over t = 0, 1, ..., which moves nothing."""
    shape, index = graph.shapes[op.inputs[0]], graph.values.get(op.inputs[1])
    numbers = op.params["dimension_numbers"]
    if index is None or index.ndim != 2 or not shape or len(index) != shape[0]:
        return False
    whole = tuple(op.params["slice_sizes"]) == (1, *shape[1:]) and 0 not in numbers.offset_dims
    sliced = not (numbers.collapsed_slice_dims or numbers.operand_batching_dims)
    if not (whole and sliced and numbers.start_index_map[:1] == (0,)):
        return False
    return np.array_equal(index[:, 0], np.arange(shape[0])) and not index[:, 1:].any()


class _Body:
    """A scan's body, of which any part can be run."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._jaxpr, self._held = jaxpr, dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))

    def needs(
        self, wanted: Sequence[Atom], given: Collection[BodyVar]
    ) -> tuple[list[JaxprEqn], list[BodyVar]]:
        """Return the equations that lead from the `given` variables, and those that they read."""
        live, kept = {atom for atom in wanted if isinstance(atom, BodyVar)}, []
        for eqn in reversed(self._jaxpr.eqns):
            if any(var in live and var not in given for var in eqn.outvars):
                kept.append(eqn)
                live.update(atom for atom in eqn.invars if isinstance(atom, BodyVar))
        return kept[::-1], [var for var in given if var in live]

    def __call__(self, wanted: Sequence[Atom], given: Mapping[BodyVar, Array]) -> list[Array]:
        values = {**self._held, **given}

        def read(atom: Atom) -> Array:
            if isinstance(atom, Literal):
                return jnp.asarray(atom.val, jaxprs.type_of(atom).dtype)
            return values[atom]

        for eqn in self.needs(wanted, given)[0]:
            results = jaxprs.bind(eqn.primitive, eqn.params, list(map(read, eqn.invars)))
            values = dict(zip(eqn.outvars, results, strict=True)) | values
        return list(map(read, wanted))


class _Stacking:
    """The graph's variable for each of a body's that is known so far: fixed, or one per step."""

    def __init__(self, graph: Graph, add: Add, params: Params, inputs: Sequence[Var]) -> None:
        jaxpr, self._graph, self._add = params["jaxpr"], graph, add
        self._body, self._length = _Body(jaxpr), params["length"]
        fixed, self._before, along = jaxprs.scan_inputs(params, list(jaxpr.invars))
        constants, self._first, xs = jaxprs.scan_inputs(params, list(inputs))
        self._fixed = dict(zip(fixed, constants, strict=True))
        self._stacked = dict(zip(along, xs, strict=True))
        self._after, self._ys = (
            jaxpr.outvars[: len(self._before)],
            jaxpr.outvars[len(self._before) :],
        )

    def _inline(self, function: Callable, inputs: Sequence[Var]) -> list[Var]:
        types = [jax.ShapeDtypeStruct(*self._graph.type_of(var)) for var in inputs]
        return self._add(jax.make_jaxpr(function)(*types), inputs)

    def _mapped(self, wanted: Sequence[Atom], without: Atom | None = None) -> list[Var]:
        """Compute some of the body's variables at every step."""
        known = self._fixed | {k: v for k, v in self._stacked.items() if k is not without}
        used = self._body.needs(wanted, known)[1]

        def step(*values: Array) -> list[Array]:
            return self._body(wanted, dict(zip(used, values, strict=True)))

        axes = tuple(None if var in self._fixed else 0 for var in used)
        mapped = jax.vmap(step, axes, axis_size=self._length) if used else None
        alike = lambda: [jnp.broadcast_to(a, (self._length, *a.shape)) for a in step()]  # noqa: E731
        return self._inline(mapped or alike, [known[var] for var in used])

    def _scanned(self, parts: Sequence[int]) -> list[Var]:
        """Run the recursion of some parts of the carry, and return them after every step."""
        before, after = [self._before[j] for j in parts], [self._after[j] for j in parts]
        known = self._fixed | self._stacked
        used = [var for var in self._body.needs(after, [*known, *before])[1] if var in known]

        def run(*arrays: Array) -> list[Array]:
            values = dict(zip(used, arrays[len(parts) :], strict=True))

            def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
                now = dict(zip([*before, *along], [*carry, *xs], strict=True))
                return (results := self._body(after, values | now)), results

            along = [var for var in used if var in self._stacked]
            xs = [values[var] for var in along]
            return lax.scan(step, list(arrays[: len(parts)]), xs, self._length)[1]

        return self._inline(run, [*(self._first[j] for j in parts), *(known[v] for v in used)])

    def _groups(self) -> list[tuple[list[int], bool]]:
        """Return the parts of the carry that read each other, in order, and if they recur."""
        reads = [self._body.needs([atom], self._before)[1] for atom in self._after]
        edges = np.array([[var in read for var in self._before] for read in reads])
        count, group = connected_components(edges, connection="strong")
        earlier = {g: set(group[edges[group == g].any(axis=0)]) - {g} for g in range(count)}
        groups = [np.flatnonzero(group == g) for g in TopologicalSorter(earlier).static_order()]
        return [(parts.tolist(), bool(edges[np.ix_(parts, parts)].any())) for parts in groups]

    def _shifted(self, first: Array, after: Array) -> Array:
        return jnp.concatenate([first[None], after[:-1]]) if self._length > 1 else first[None]

    def results(self) -> list[Var]:
        """Return the last carry and the stacked results."""
        last, recurring = list(self._first), []
        for parts, recurs in self._groups() if self._before else ():
            atoms = [self._after[j] for j in parts]
            found = self._scanned(parts) if recurs else self._mapped(atoms)
            for j, atom, var in zip(parts, atoms, found, strict=True):
                (self._stacked[self._before[j]],) = self._inline(self._shifted, [last[j], var])
                (last[j],) = self._inline(lambda after: after[-1], [var])
                if recurs and isinstance(atom, BodyVar) and atom not in self._before:
                    self._stacked[atom] = var
                    recurring += [(atom, var)] if var in self._graph.varying else []
        for atom, var in recurring:
            (self._graph.recursions[var],) = self._mapped([atom], without=atom)
        return last + self._mapped(self._ys)


def stacked(graph: Graph, add: Add, params: Params, inputs: Sequence[Var]) -> list[Var]:
    """Add a scan to a graph as steps on whole arrays, and return its outputs."""
    return _Stacking(graph, add, params, inputs).results()

"""A traced model: its sites, and the graph that computes their arrays.

`tracing.trace` makes one. Later layers ask it for an array's variable, for the values that the data
alone decide, and for what depends on the effects.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from jax.extend.core import Jaxpr

from remarg.backend.function import extract
from remarg.frontend.call import Call
from remarg.frontend.recorder import Choices
from remarg.frontend.sites import COORDINATES, Aspect, Key, Kind, Site, key_of_mark
from remarg.ir.build import Builder
from remarg.ir.graph import Graph, Shape, Var
from remarg.proof.units import Term

# The coordinates of `Traced.somewhere` lie in 0.3 ± 1/5: ordinary values, and never 0 or 1.
_CENTRE, _SHRINK = 0.3, 5


def broadcast_rows(rows: np.ndarray, shape: Shape) -> np.ndarray:
    """Broadcast an array to a shape whose leading axes are its own."""
    return np.broadcast_to(np.expand_dims(rows, tuple(range(rows.ndim, len(shape)))), shape)


def build(
    jaxpr: Jaxpr, keys: Iterable[Key], choices: Choices, sparse: bool
) -> tuple[Graph, dict[Key, Var]]:
    """Return the graph of a recorded model, with the variables of its outputs and its marks."""
    builder = Builder(sparse=sparse, stacking=bool(choices.scanned_effects))
    outputs = dict(zip(keys, builder.add(jaxpr, [builder.graph.constant(0.0)]), strict=True))
    marks = {key_of_mark(label): var for label, var in builder.graph.marks.items()}
    return builder.graph, outputs | marks


@dataclass(frozen=True)
class Traced:
    """A model's sites and graph.

    Attributes
    ----------
    vars
        The graph's variable for each array, by aspect and site.
    jaxpr, keys
        The program from which the graph was built, and the names of its outputs.
    """

    call: Call
    choices: Choices
    sites: Mapping[str, Site]
    graph: Graph
    vars: Mapping[Key, Var]
    jaxpr: Jaxpr
    keys: tuple[Key, ...]

    def named(self, *kinds: Kind) -> list[str]:
        """Return the sites of some kinds, in the model's order."""
        return [name for name, site in self.sites.items() if site.kind in kinds]

    def select(self, what: Aspect, names: Iterable[str]) -> dict[str, Var]:
        """Return one aspect of those of the sites that have it."""
        return {name: self.vars[what, name] for name in names if (what, name) in self.vars}

    def values_of(self, *kinds: Kind) -> dict[str, Var]:
        """Return the variables that hold the values of the sites of some kinds."""
        return self.select(Aspect.VALUE, self.named(*kinds))

    def known(self, what: Aspect, name: str) -> np.ndarray | None:
        """Return an array if the data alone decide it."""
        return self.graph.values.get(self.vars.get((what, name), -1))

    def is_scaled(self, name: str) -> bool:
        """Tell whether a site is under a `scale` that is not known to be 1."""
        has_scale = (Aspect.WEIGHT, name) in self.vars
        return has_scale and not np.all(self.known(Aspect.WEIGHT, name) == 1)

    def varies(self, what: Aspect, name: str) -> bool:
        """Tell whether an effect reaches an array."""
        return self.vars.get((what, name)) in self.graph.varying

    def sources(self, name: str) -> tuple[Var, ...]:
        """Return the variables of the coordinates over which an effect is integrated."""
        return tuple(self.vars[what, name] for what in COORDINATES if (what, name) in self.vars)

    def counted(self, term: Term) -> np.ndarray:
        """Return which of a term's elements are not known to be masked."""
        mask, shape = self.known(Aspect.MASK, term.site), self.graph.shapes[term.var]
        if mask is not None:
            with suppress(ValueError):  # the term need not have the shape of its site's rows
                return np.broadcast_to(mask, shape)
        elif self.sites[term.site].kind == Kind.FACTOR:
            return ~self.graph.known_zeros(term.var)
        return np.ones(shape, bool)

    def masked(self, name: str) -> np.ndarray:
        """Return which elements of a site's value are known to be masked."""
        site, mask = self.sites[name], self.known(Aspect.MASK, name)
        rows = np.broadcast_to(False if mask is None else ~mask, site.shape[: site.free])
        return broadcast_rows(rows, site.shape)

    def other_densities(self, name: str) -> list[Var]:
        """Return the log densities of all sites but one."""
        aspects = (Aspect.DATA, Aspect.PRIOR)
        return [var for (what, site), var in self.vars.items() if what in aspects and site != name]

    def is_leaf(self, name: str) -> bool:
        """Tell whether no other site's density uses a latent site."""
        reached = self.graph.reached([self.vars[Aspect.VALUE, name]])
        return reached.isdisjoint(self.other_densities(name))

    def at_generic_point[K](
        self,
        outputs: Mapping[K, Var],
        alike: bool = False,
        given: Mapping[Key, np.ndarray] | None = None,
    ) -> dict[K, np.ndarray]:
        """Evaluate arrays at a point where no parameter or effect is special, as 0 would be.

        The point depends only on the sites' names and shapes, so two traces can be compared there.

        Parameters
        ----------
        alike
            Whether all elements of an effect have one value, so that their order does not matter.
        given
            Other values for some of the marks.
        """
        point: dict[Key, np.ndarray] = {}
        for (what, name), var in self.vars.items():
            places = sum(np.indices(self.graph.shapes[var], sparse=True), np.zeros((), int))
            places = places * (what == Aspect.FREE or not alike)
            if what in (Aspect.FREE, Aspect.REAL):
                point[what, name] = _CENTRE + np.cos(places + sum(name.encode())) / _SHRINK
            elif what == Aspect.CODE:
                point[what, name] = 1 - places % 2
        point |= given or {}
        return extract(self.graph, {key: self.vars[key] for key in point}, outputs).on_host(point)

    def sparse(self) -> Traced:
        """Return the same model with the known zeros in its products cut out."""
        graph, variables = build(self.jaxpr, self.keys, self.choices, sparse=True)
        return replace(self, graph=graph, vars=variables)

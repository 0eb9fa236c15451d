"""The subject of every observed row, or the knowledge that it has none.

The proof gives a subject to each row that an effect reaches. Any other row takes its subject from
`subjects=`, from the rest of its line in a table, or from a plate that it shares. `Rows` takes the
table of terms, and gives each observed element's subject and the sites where that is in doubt.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from remarg.errors import StructureError
from remarg.frontend.arguments import as_array
from remarg.frontend.call import unknown_site
from remarg.frontend.naming import Naming
from remarg.frontend.sites import FITTED, OUTCOMES, Aspect
from remarg.frontend.traced import Traced, broadcast_rows
from remarg.ir.graph import Shape
from remarg.proof.addends import summands
from remarg.proof.units import Role
from remarg.proof.unreached_rows import along, by_line, nominal_owners
from remarg.terms.table import TermTable

Dims = tuple[str | None, ...]  # the name of each axis that has one
Declared = dict[str, np.ndarray | None]  # by site, the user's subject of each row; None if nobody's


@dataclass(frozen=True)
class Unplaced:
    """A site with rows that may be some subject's, though nothing tells whose.

    Attributes
    ----------
    informative
        Whether any parameter reaches them.
    likely
        Whether they look like the subjects' own: as many, or beside rows that are.
    """

    site: str
    informative: bool
    likely: bool

    def refusal(self, what: str, remedy: str = "") -> StructureError:
        """Return the error for a result, `what`, that needs to know whose the rows are."""
        return StructureError(
            f"No effect reaches some rows of site {self.site!r}, and nothing tells whose they are, "
            f"but {what} depends on it. Give marginalize `subjects={{{self.site!r}: the subject of "
            f"each row}}`, with None in place of the subjects if they are nobody's{remedy}."
        )


def declared_owners(traced: Traced, given: object, count: int) -> tuple[Declared, int]:
    """Return the subject of each row of the sites in `subjects`, and the number of subjects.

    Without effects or `subjects`, each row of the longest outcome is a subject.
    """
    if not isinstance(given, Mapping | None):
        raise StructureError(
            "`subjects` must be a dict from observed sites to their rows' subjects."
        )
    observed = traced.named(*OUTCOMES)
    shapes = {name: traced.graph.shapes[traced.vars[Aspect.DATA, name]] for name in observed}
    given = dict(given or {})
    if not count and all(index is None for index in given.values()):
        left = [name for name in observed if name not in given]
        rows = {name: shapes[name][0] for name in left if shapes[name]}
        longest = {name: np.arange(n) for name, n in rows.items() if n == max(rows.values())}
        given |= longest or {name: np.zeros((), int) for name in left}
    owners: Declared = {}
    for name, index in given.items():
        if name not in shapes:
            raise StructureError(f"In `subjects`: {unknown_site(name, shapes, 'observed site')}")
        owners[name] = None if index is None else _checked(name, index, shapes[name], count)
    largest = max((int(index.max()) for index in owners.values() if index is not None), default=0)
    return owners, count or 1 + largest


def _checked(name: str, given: object, shape: Shape, count: int) -> np.ndarray:
    index = np.asarray(as_array(given))
    if index.dtype.kind not in "iu" or index.min() < 0 or index.max() >= (count or np.inf):
        raise StructureError(
            f"`subjects[{name!r}]` must hold integer codes from 0 to one less than the number of "
            "subjects. pandas.factorize makes them from any ids."
        )
    if index.shape != shape[: index.ndim]:
        raise StructureError(
            f"`subjects[{name!r}]` has shape {index.shape}, but the site's rows have shape {shape}."
            + " Leave the rows of a factor unsummed." * (not shape)
        )
    return broadcast_rows(index, shape)


def _filled(owner: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.where(owner < 0, other, owner)


def _from_lines(owner: np.ndarray) -> np.ndarray:
    """Fill the gaps of a table in which each line has one subject."""
    for axis in range(owner.ndim if owner.ndim > 1 else 0):
        if (lines := by_line(owner, axis)) is not None:
            return _filled(owner, along(lines, axis, owner.ndim))
    return owner


def _from_plates(owner: np.ndarray, dims: Dims, donor: np.ndarray, its: Dims) -> np.ndarray:
    """Fill gaps from another array's subjects, if the axes that the two share decide them."""
    pairs = [(dims.index(dim), j) for j, dim in enumerate(its) if dim and dim in dims]
    pairs = sorted((i, j) for i, j in pairs if owner.shape[i] == donor.shape[j])
    if not pairs:
        return owner
    moved = np.moveaxis(donor, [j for _, j in pairs], range(len(pairs)))
    lines = by_line(moved.reshape(np.prod(moved.shape[: len(pairs)]), -1), 0)
    shape = [size if i in dict(pairs) else 1 for i, size in enumerate(owner.shape)]
    return owner if lines is None else _filled(owner, lines.reshape(shape))


class Rows:
    """Whose the observed terms are. Each dict has the numbers of the DATA terms as its keys.

    Attributes
    ----------
    sites
        The site of each term.
    owners
        The subject of each element that counts, or -1. Masked ones may have either.
    counted
        Which elements are not masked.
    """

    def __init__(self, table: TermTable, naming: Naming, declared: Declared, count: int) -> None:
        self._table, self._naming, self._declared, self._count = table, naming, declared, count
        numbers = table.numbers([Role.DATA])
        self.sites = {i: table.terms[i].site for i in numbers}
        self.counted = {i: table.traced.counted(table.terms[i]) for i in numbers}
        self.owners = {i: self._with_declared(i) for i in numbers}
        if any(self.unowned(i).any() for i in numbers):
            self.owners = self.all_owners

    def unowned(self, term: int) -> np.ndarray:
        """Return which of a term's elements count, and have no subject."""
        return (self.owners[term] < 0) & self.counted[term]

    def completed(self) -> TermTable:
        """Return the table with every subject counted, and the rows that no effect reaches."""
        table, attached = self._table, {}
        for i, owner in self.owners.items():
            if (placed := (table.owners[i] < 0) & self.counted[i] & (owner >= 0)).any():
                attached[i] = np.where(placed, owner, -1)
        grouping = replace(table.grouping, subjects=self._count)
        return replace(table, grouping=grouping, attached=attached)

    def _with_declared(self, term: int) -> np.ndarray:
        """Return a term's proved subjects, with those of `subjects=` in the gaps."""
        site, owner = self.sites[term], self._table.owners[term]
        declared = self._declared.get(site)
        if declared is None or declared.shape != owner.shape:
            return owner
        clash = (owner >= 0) & (owner != declared)
        if clash.any() and not self._table.grouping.crossed:
            raise StructureError(
                f"`subjects[{site!r}]` gives subject {declared[clash][0]} a row that depends on "
                f"the effects of subject {owner[clash][0]}. Use the codes that index the effects."
            )
        return _filled(owner, declared)

    def _dims(self, term: int) -> Dims:
        site, shape = self._table.traced.sites[self.sites[term]], self.owners[term].shape
        whole = site.shape[: len(shape)] == shape
        return tuple(self._naming.dims[site.name][: len(shape)]) if whole else (None,) * len(shape)

    def _effects(self) -> Iterator[tuple[np.ndarray, Dims]]:
        """Yield the subject of each element of each effect, with the names of its axes."""
        grouping = self._table.grouping
        for depth, factor in enumerate(grouping.factors):
            subject = factor.subject
            if depth and not grouping.crossed:  # an inner unit with no rows was put anywhere
                subject = np.where(factor.used(list(self.owners)), subject, -1)
            for name, index in factor.sites.items():
                shape = self._table.traced.sites[name].shape
                owner = self._table.units[name].spread(subject[index], shape)
                yield owner, tuple(self._naming.dims[name])

    @cached_property
    def all_owners(self) -> dict[int, np.ndarray]:
        """`owners`, with the subjects of the masked elements too, as far as they can be told."""
        table, owners = self._table, dict(self.owners)
        undeclared = [i for i in owners if self.sites[i] not in self._declared]
        gapped = [i for i in undeclared if (owners[i] < 0).any()]
        masked = [i for i in gapped if not self.counted[i].all() and table.terms[i].units]
        variables = [table.terms[i].var for i in masked]
        written = nominal_owners(table.graph, table.source_subjects(), variables)
        owners |= {i: _filled(owners[i], found) for i, found in zip(masked, written, strict=True)}
        for _ in range(2):  # a site that takes its subjects from one plate may pass them to another
            for i in gapped:
                donors = [*self._effects(), *((owners[j], self._dims(j)) for j in owners if j != i)]
                for donor, dims in donors:
                    owners[i] = _from_plates(owners[i], self._dims(i), donor, dims)
                owners[i] = _from_lines(owners[i])
        return owners

    def of_site(self, name: str, shape: Sequence[int], masked: bool = False) -> np.ndarray | None:
        """Return the subjects of a site's rows, for an array whose leading axes are those rows."""
        for i, owner in (self.all_owners if masked else self.owners).items():
            if self.sites[i] == name and owner.shape == tuple(shape[: owner.ndim]):
                return broadcast_rows(owner, tuple(shape))
        return None

    @cached_property
    def present(self) -> np.ndarray:
        """Which subjects have an observation."""
        found = np.zeros(self._count + 1, bool)
        for i, owner in self.owners.items():
            found[owner[self.counted[i]]] = True
        return found[:-1]

    @cached_property
    def unplaced(self) -> list[Unplaced]:
        """The sites with rows that may be some subject's, though nothing tells whose."""
        found = (self._judge(i) for i in self.owners if self.unowned(i).any())
        return [site for site in found if site is not None]

    def _judge(self, term: int) -> Unplaced | None:
        """Return None for a term that is known to be nobody's, such as a penalty."""
        traced, var = self._table.traced, self._table.terms[term].var
        graph, site = traced.graph, traced.sites[self.sites[term]]
        if site.name in self._declared or site.kind not in OUTCOMES:
            return None
        parameters = traced.values_of(*FITTED).values()
        # How many numbers among the parameters the term reads.
        read = sum(graph.size(source) for source in parameters if var in graph.reached([source]))
        if (self.owners[term] >= 0).any():
            return Unplaced(site.name, read > 0, likely=True)
        rows = max(map(graph.size, summands(graph, var)))
        # A plate with fewer rows than there are subjects holds others, such as outside studies.
        apart = rows < self.present.sum() and bool(site.plates)
        if apart or rows == 1 or (site.conditioned and not read):
            return None
        if rows <= read and rows != self._count:  # a term for each coefficient
            return None
        return Unplaced(site.name, read > 0, likely=rows >= self.present.sum())

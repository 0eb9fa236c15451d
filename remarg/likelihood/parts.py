"""The parts of the data that make up one likelihood, in this process and in any others.

`Parts.combined` takes bound models of whole subjects, checks that they belong together, and pads
them to share compiled code. The result joins and splits their arrays, and sums over processes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, overload

import jax
import numpy as np

from remarg.backend import processes
from remarg.errors import StructureError
from remarg.frontend.sites import FITTED, Aspect
from remarg.ir.pytree import form, is_traced
from remarg.ir.types import AnyArray
from remarg.likelihood import agreement
from remarg.likelihood.agreement import Facts
from remarg.likelihood.bound import BoundModel
from remarg.likelihood.statistics import site_with_statistic
from remarg.terms import sizes
from remarg.terms.rows import Unplaced
from remarg.terms.subjects import Subjects

# Each form is compiled separately. With more than this, the parts are better cut another way.
MOST_FORMS = 32


def _lengthened(array: np.ndarray, axis: int, length: int) -> np.ndarray:
    widths = [(0, length - n if a == axis else 0) for a, n in enumerate(array.shape)]
    return np.pad(array.astype(float), widths, constant_values=np.nan)


@dataclass(frozen=True)
class Parts(Sequence[BoundModel]):
    """This process's parts.

    Attributes
    ----------
    distributed
        Whether other processes hold more.
    offset
        How many subjects earlier processes hold.
    others
        The facts of all parts in all processes, if there are several.
    """

    local: tuple[BoundModel, ...]
    distributed: bool = False
    offset: int = 0
    others: tuple[Facts, ...] = ()

    @classmethod
    def combined(cls, local: Sequence[BoundModel]) -> Parts:
        """Join this process's parts. In a distributed run, every process must call this."""
        distributed = processes.is_distributed()
        several = distributed or len(local) > 1
        own = ([Facts.of(part) for part in local], site_with_statistic(local) if several else None)
        facts, statistics = zip(*(processes.exchange(own) if distributed else [own]), strict=True)
        every = [part for process in facts for part in process]
        agreement.check_agreement(every)
        for site in filter(None, statistics):
            raise agreement.statistic_refusal(f"Site {site!r}")
        for name in local[0].visible(*FITTED) if several else ():
            if local[0].subjects.dim in local[0].naming.dims[name]:
                raise StructureError(
                    f"Site {name!r} has an entry for each subject, which the parts cannot share. "
                    "Integrate it out too, or use one `bind`."
                )
        earlier = [part for process in facts[: jax.process_index()] for part in process]
        offset = sum(part.size for part in earlier)
        padding = sizes.matched([part.integrals.lengths for part in local])
        repeated = agreement.repeated(every)[len(earlier) :]
        changes = zip(local, padding, repeated, strict=False)
        local = [replace(part, size=size, repeated=sites) for part, size, sites in changes]
        if (forms := len({form(part.integrals.marginal) for part in local})) > MOST_FORMS:
            raise StructureError(
                f"These parts need {forms} separate compilations, and the limit is {MOST_FORMS}. "
                "The model has a step, such as a scan or a sum over rows, that cannot be padded to "
                "a common size. Use fewer parts, or parts of equal size."
            )
        return cls(tuple(local), distributed, offset, tuple(every))

    def __len__(self) -> int:
        return len(self.local)

    @overload
    def __getitem__(self, index: int) -> BoundModel: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[BoundModel]: ...
    def __getitem__(self, index: int | slice) -> BoundModel | Sequence[BoundModel]:
        return self.local[index]

    @cached_property
    def subjects(self) -> Subjects:
        """This process's subjects."""
        every = [part.subjects for part in self]
        labels = np.concatenate([subjects.labels for subjects in every])
        if (len(self) > 1 or self.distributed) and every[0].dim not in self[0].naming.coords:
            labels = self.offset + np.arange(len(labels))

        def joined(arrays: Sequence[AnyArray | None]) -> np.ndarray | None:
            pairs = zip(every, arrays, strict=True)
            filled = [np.ones(len(s)) if a is None else a for s, a in pairs]
            return None if all(a is None for a in arrays) else np.concatenate(filled)

        present = np.concatenate([s.present for s in every])
        counts, weights = joined([s.counts for s in every]), joined([s.weights for s in every])
        return Subjects(every[0].dim, labels, present, counts, weights)

    @property
    def weighted(self) -> bool:
        """Whether any subject in any process has a sampling weight."""
        return self.subjects.weights is not None or any(part.weighted for part in self.others)

    @property
    def unplaced(self) -> list[Unplaced]:
        """The sites with rows that bear on the parameters, and whose subjects are not known."""
        found = [*self[0].rows.unplaced, *(site for part in self.others for site in part.unplaced)]
        return [site for site in found if site.informative]

    @cached_property
    def per_part(self) -> tuple[str, ...]:
        """The deterministic sites that differ from part to part, though no effect reaches them."""
        return tuple(agreement.differing([part.derived for part in self.others]))

    @property
    def people(self) -> int:
        """The number of people with an observation, in all processes."""
        return sum(part.people for part in self.others) if self.others else self.subjects.people

    def add_up(self, values: Any) -> Any:
        """Sum this process's numbers with those of the others."""
        if not self.distributed:
            return values
        if is_traced(values):
            raise StructureError(
                "A total over several processes cannot be taken under jit, grad or vmap. Use "
                "remarg.fit_ml, remarg.fit_map or remarg.nuts."
            )
        return processes.add_up(np.asarray(values))

    def only(self, what: str) -> BoundModel:
        """Return the one part, or refuse `what`, which cannot be done in parts."""
        if len(self) > 1 or self.distributed:
            raise StructureError(f"{what} needs all the data in one `bind`, not in parts.")
        return self[0]

    def axis(self, name: str) -> int | None:
        """Return the axis along which the parts' values of a site follow one another, if any."""
        units = self[0].table.units.get(self[0].aliases.get(name, name))
        if units is not None and units.axes and not units.flat:
            return units.axes[0]
        shapes = np.array([part.sites[name].shape for part in self])
        differing = np.flatnonzero((shapes != shapes[0]).any(axis=0))
        dims = self[0].naming.dims[name]
        if self.subjects.dim in dims:
            return dims.index(self.subjects.dim)
        return int(differing[0]) if len(differing) else 0 if dims else None

    def concatenate(self, name: str, arrays: Sequence[np.ndarray], leading: int = 0) -> np.ndarray:
        """Join the parts' values of a site, which may have further axes in front.

        Series that lie side by side are padded with NaN to the length of the longest.
        """
        if len(arrays) == 1:
            return arrays[0]
        axis = self.axis(name)
        if axis and len(lengths := {array.shape[leading] for array in arrays}) > 1:
            arrays = [_lengthened(array, leading, max(lengths)) for array in arrays]
        return np.stack(arrays, leading) if axis is None else np.concatenate(arrays, leading + axis)

    def joined(self, name: str, arrays: Sequence[np.ndarray], leading: int = 0) -> np.ndarray:
        """Concatenate the parts' values of a site, unless they all repeat the first's."""
        common = name not in self[0].hidden and name not in self.per_part
        repeated = all(name in part.repeated for part in self[1:])
        return arrays[0] if common or repeated else self.concatenate(name, arrays, leading)

    def split(self, values: Mapping[str, object] | None) -> list[Any]:
        """Undo `concatenate` for a dict of effects."""
        if len(self) == 1 or not isinstance(values, Mapping):
            return [values] * len(self)
        pieces: list[dict[str, np.ndarray]] = [{} for _ in self]
        for name in values.keys() & self[0].sites.keys():
            if self[0].traced.varies(Aspect.VALUE, name):
                axis, whole = self.axis(name), np.asarray(values[name])
                shares: np.ndarray | list[np.ndarray] = whole
                if axis is not None:
                    ends = np.cumsum([part.sites[name].shape[axis] for part in self])
                    shares = np.split(whole, ends[:-1], axis)
                for part, piece, value in zip(self, pieces, shares, strict=True):
                    piece[name] = value[: part.sites[name].shape[0]] if axis else value
        return pieces

    def describe(self) -> list[str]:
        """Say what is integrated, in a few phrases."""
        grouping = self[0].table.grouping
        unit = "independent block" if grouping.crossed else "subject"
        count = len(self.subjects)
        phrases = [f"{count:,} {unit}{'s' * (count != 1)}"]
        if self.people != self.subjects.present.sum():
            phrases[0] += f" for {self.people:,} people"
        link = " crossed with " if grouping.crossed else " enclosing "
        names = link.join(", ".join(factor.sites) for factor in grouping.factors)
        phrases.append(f"{names} integrated out" if names else "no effects")
        if (rule := self[0].options.rule) is not None:
            phrases[-1] += f" by {rule}"
        return phrases + [f"{len(self)} parts"] * (len(self) > 1)

"""The parts of the data that make up one likelihood, in this process and in any others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import jax
import numpy as np

from remarg.errors import StructureError
from remarg.likelihood.part import Part
from remarg.model import padding
from remarg.model.subjects import Subjects
from remarg.program import processes
from remarg.program.pytree import form, is_traced

MOST_FORMS = 32


@dataclass(frozen=True)
class Parts(Sequence[Part]):
    """This process's parts.

    Attributes
    ----------
    distributed
        Whether other processes hold more.
    offset, elsewhere
        How many subjects earlier processes hold, and how many people all others do.
    """

    local: tuple[Part, ...]
    distributed: bool = False
    offset: int = 0
    elsewhere: int = 0

    @classmethod
    def combined(cls, local: Sequence[Part]) -> "Parts":
        facts = [[_facts(part) for part in local]]
        distributed = processes.is_distributed()
        facts = processes.exchange(facts[0]) if distributed else facts
        _check_agreement([part for process in facts for part in process])
        rank = jax.process_index() if distributed else 0
        offset = sum(part["size"] for process in facts[:rank] for part in process)
        others = sum(
            part["people"] for i, process in enumerate(facts) if i != rank for part in process
        )
        sizes = padding.matched([(part.proved, len(part.subjects)) for part in local])
        local = [part.padded(chosen) for part, chosen in zip(local, sizes, strict=True)]
        if (forms := len({form(part.marginal) for part in local})) > MOST_FORMS:
            raise StructureError(
                f"These parts need {forms} separate compilations, and the limit is {MOST_FORMS}. "
                "The model has a step, such as a scan or a sum over rows, that cannot be padded to "
                "a common size. Use fewer parts, or parts of equal size."
            )
        return cls(tuple(local), distributed, offset, others)

    def __len__(self) -> int:
        return len(self.local)

    @overload
    def __getitem__(self, index: int) -> Part: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Part]: ...
    def __getitem__(self, index: Any) -> Any:
        return self.local[index]

    @cached_property
    def subjects(self) -> Subjects:
        """This process's subjects."""
        every = [part.subjects for part in self]
        labels = np.concatenate([subjects.labels for subjects in every])
        if (len(self) > 1 or self.distributed) and not _is_named(self[0]):
            labels = self.offset + np.arange(len(labels))

        def joined(what: str) -> Any:
            values = [getattr(subjects, what) for subjects in every]
            if all(value is None for value in values):
                return None
            filled = [
                np.ones(len(s)) if v is None else v for s, v in zip(every, values, strict=True)
            ]
            return np.concatenate(filled)

        return Subjects(every[0].dim, labels, joined("counts"), joined("weights"))

    @property
    def people(self) -> int:
        return self.subjects.people + self.elsewhere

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

    def only(self, what: str) -> Part:
        if len(self) > 1 or self.distributed:
            raise StructureError(f"{what} needs all the data in one `bind`, not in parts.")
        return self[0]

    def axis(self, name: str) -> int | None:
        """Return the axis along which the parts' values of a site follow one another, if any."""
        proved = self[0].proved
        units = proved.units.get(proved.traced.choices.aliases.get(name, name))
        if units is not None and units.axes and not units.flat:
            return units.axes[0]
        shapes = np.array([part.traced.sites[name].shape for part in self])
        differing = np.flatnonzero((shapes != shapes[0]).any(axis=0))
        dims = self[0].naming.dims[name]
        if self.subjects.dim in dims:
            return dims.index(self.subjects.dim)
        return int(differing[0]) if len(differing) else 0 if dims else None

    def concatenate(self, name: str, arrays: Sequence[np.ndarray], leading: int = 0) -> np.ndarray:
        """Join the parts' values of a site, which may have further axes in front."""
        if len(arrays) == 1:
            return arrays[0]
        axis = self.axis(name)
        return np.stack(arrays, leading) if axis is None else np.concatenate(arrays, leading + axis)

    def split(self, values: Mapping[str, Any] | None) -> list[Any]:
        """Undo `concatenate` for a dict of effects."""
        if len(self) == 1 or not isinstance(values, Mapping):
            return [values] * len(self)
        pieces: list[dict[str, Any]] = [{} for _ in self]
        for name in values.keys() & self[0].traced.sites.keys():
            if self[0].traced.varies("value", name):
                axis, whole = self.axis(name), np.asarray(values[name])
                shares: Any = whole
                if axis is not None:
                    ends = np.cumsum([part.traced.sites[name].shape[axis] for part in self])
                    shares = np.split(whole, ends[:-1], axis)
                for piece, value in zip(pieces, shares, strict=True):
                    piece[name] = value
        return pieces

    def describe(self) -> list[str]:
        """Say what is integrated, in a few phrases."""
        grouping = self[0].proved.grouping
        unit = "independent block" if grouping.crossed else "subject"
        count = len(self.subjects)
        phrases = [f"{count:,} {unit}{'s' * (count != 1)}"]
        if self.people != count:
            phrases[0] += f" for {self.people:,} people"
        link = " crossed with " if grouping.crossed else " enclosing "
        names = link.join(", ".join(factor.sites) for factor in grouping.factors)
        phrases.append(f"{names} integrated out" if names else "no effects")
        if (rule := self[0].options.rule) is not None:
            phrases[-1] += f" by {rule}"
        return phrases + [f"{len(self)} parts"] * (len(self) > 1)


def _is_named(part: Part) -> bool:
    return part.subjects.dim in part.naming.coords


def _facts(part: Part) -> dict[str, Any]:
    sites = part.traced.sites
    names = part.visible("parameter", "param")
    return {
        "shapes": {name: sites[name].shape for name in names},
        "effects": sorted(part.proved.units),
        "labels": part.subjects.labels if _is_named(part) else None,
        "size": len(part.subjects),
        "people": part.subjects.people,
    }


def _check_agreement(parts: Sequence[Mapping[str, Any]]) -> None:
    first = parts[0]
    for number, part in enumerate(parts):
        for name in first["shapes"].keys() | part["shapes"].keys():
            shapes = first["shapes"].get(name), part["shapes"].get(name)
            if shapes[0] != shapes[1]:
                raise StructureError(
                    f"Parameter {name!r} has shape {shapes[0]} in part 0 but {shapes[1]} in part "
                    f"{number}. Pass its size to the model as an argument, instead of computing it "
                    "from the rows of a part."
                )
        if part["effects"] != first["effects"] or (part["labels"] is None) != (
            first["labels"] is None
        ):
            raise StructureError(
                f"Parts 0 and {number} differ in their effects, or only one names its subjects. "
                "Bind every part from the same `marginalize`."
            )
    if first["labels"] is not None:
        labels, times = np.unique(
            np.concatenate([part["labels"] for part in parts]), return_counts=True
        )
        if (times > 1).any():
            twice = labels[times.argmax()]
            where = [number for number, part in enumerate(parts) if twice in part["labels"]]
            raise StructureError(
                f"Subject {twice} is in parts {where}. Split the data by subject, so that all the "
                "rows of each are in one part."
            )

"""What the parts of one likelihood must agree on, and the terms that they all repeat.

Takes the `Facts` of every part, which are small enough to send between processes. Raises
`StructureError` where they conflict, and says which unowned terms must be counted only once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from remarg.errors import StructureError
from remarg.frontend.edits import differ
from remarg.frontend.sites import FITTED, Aspect, Kind
from remarg.likelihood.bound import BoundModel
from remarg.terms.rows import Unplaced


@dataclass(frozen=True)
class Facts:
    """What other parts and processes need to know of one part.

    Attributes
    ----------
    shapes
        Of the parameters.
    method
        The effects, the `rule` and the `tol`.
    has_importance_points
        As of a `BoundModel`. Such a part's rules suit no other.
    labels, size
        The subjects' labels, if the user gave any, and their number.
    priors, derived, unowned
        By site, at one value of the parameters: their values and priors, the deterministic sites
        that no effect reaches, and the terms of no subject.
    """

    shapes: Mapping[str, tuple[int, ...]]
    method: tuple[object, ...]
    has_importance_points: bool
    labels: np.ndarray | None
    size: int
    people: int
    weighted: bool
    unplaced: Sequence[Unplaced]
    priors: Mapping[str, np.ndarray]
    derived: Mapping[str, np.ndarray]
    unowned: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, part: BoundModel) -> Facts:
        traced, rows, names = part.traced, part.rows, part.visible(*FITTED)
        independent = [name for name in names if not traced.varies(Aspect.PRIOR, name)]
        terms = {i: part.table.terms[i].var for i in rows.owners if rows.unowned(i).any()}
        pieces = [
            (rows.sites[i], a[rows.unowned(i)]) for i, a in traced.at_generic_point(terms).items()
        ]
        priors = traced.at_generic_point(traced.select(Aspect.PRIOR, independent))
        values = traced.at_generic_point(traced.select(Aspect.VALUE, independent))
        return cls(
            {name: traced.sites[name].shape for name in names},
            (sorted(part.effects), part.options.rule, part.options.tol),
            part.has_importance_points,
            part.subjects.labels if part.subjects.dim in part.naming.coords else None,
            len(part.subjects),
            part.subjects.people,
            part.subjects.weights is not None,
            rows.unplaced,
            {name: np.append(value, priors.get(name, ())) for name, value in values.items()},
            traced.at_generic_point(traced.select(Aspect.VALUE, part.visible(Kind.DETERMINISTIC))),
            {site: np.hstack([a for name, a in pieces if name == site]) for site, _ in pieces},
        )


def _alike(arrays: Sequence[np.ndarray]) -> bool:
    return all(a.shape == arrays[0].shape and not differ(a, arrays[0]).any() for a in arrays)


def differing(found: Sequence[Mapping[str, np.ndarray]]) -> list[str]:
    """Return the sites whose arrays are not the same in all the parts that have them."""
    names = dict.fromkeys(name for part in found for name in part)
    return [name for name in names if not _alike([part[name] for part in found if name in part])]


def repeated(parts: Sequence[Facts]) -> list[frozenset[str]]:
    """Return for each part the sites whose unowned terms an earlier part has counted."""
    own, seen, found = set(differing([part.unowned for part in parts])), set[str](), []
    for part in parts:
        found.append(frozenset(seen & part.unowned.keys()))
        seen |= part.unowned.keys() - own
        for site in part.unplaced:
            if site.likely and site.site in found[-1]:
                raise site.refusal("whether they count once or in every part")
    return found


def statistic_refusal(what: str) -> StructureError:
    return StructureError(
        f"{what} depends on a statistic of the rows, such as a mean, a maximum or a numbering of "
        "levels, which each part would take for itself. Compute it from all the data beforehand, "
        "and pass it to the model."
    )


def check_agreement(parts: Sequence[Facts]) -> None:
    """Refuse parts that differ in their parameters, priors or method, or that share a subject."""
    first = parts[0]
    for number, part in enumerate(parts):
        for name in first.shapes.keys() | part.shapes.keys():
            expected, found = first.shapes.get(name), part.shapes.get(name)
            if found != expected:
                raise StructureError(
                    f"Parameter {name!r} has shape {expected} in part 0 but {found} in part "
                    f"{number}. Pass its size to the model as an argument, instead of computing it "
                    "from the rows of a part."
                )
        if part.method != first.method or (part.labels is None) != (first.labels is None):
            raise StructureError(
                f"Parts 0 and {number} differ in their effects, `rule` or `tol`, or only one names "
                "its subjects. Bind every part from the same `marginalize`."
            )
        if part.has_importance_points != first.has_importance_points:
            raise StructureError(
                f"The effects {first.method[0]} are crossed in only one of parts 0 and {number}, "
                "so no one rule suits both. Use one `bind`, or rule=remarg.Laplace()."
            )
    for name in differing([part.priors for part in parts]):
        raise statistic_refusal(f"The prior of {name!r} differs between the parts, as if it")
    named = [part.labels for part in parts if part.labels is not None]
    if named and (twice := pd.Series(np.concatenate(named)).duplicated().to_numpy()).any():
        label = np.concatenate(named)[twice.argmax()]
        where = [number for number, labels in enumerate(named) if label in list(labels)]
        raise StructureError(
            f"Subject {label} is in parts {where}. Split the data by subject, so that all the rows "
            "of each are in one part."
        )

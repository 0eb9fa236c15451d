"""A model with the arguments to run it on.

A `Call` takes the user's model and arguments, runs the model on them in 64 bits, and makes
variations of itself with other arguments or data.
"""

import difflib
import inspect
import threading
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from remarg.errors import StructureError
from remarg.frontend import arguments, contents
from remarg.frontend.carries import MatchedCarries
from remarg.frontend.columns import Wrap, for_jax

# numpyro keeps its handlers in one list for all threads, so only one may run a model at a time.
ONE_AT_A_TIME = threading.RLock()
# Between a name and the one suggested for it. Short names need less than difflib's 0.6.
_LEAST_SIMILARITY = 0.5


@dataclass(frozen=True)
class Call:
    """A model and the arguments to run it on.

    Attributes
    ----------
    eager
        Whether the model reads the values of `jnp` results.
    wrap
        Which of its columns and tables it passes to JAX.
    original
        The user's own model, if `model` is a copy of it.
    """

    model: Callable[..., Any]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    eager: bool = False
    wrap: Wrap = Wrap.MASKED_ARRAYS
    original: Callable[..., Any] | None = None

    def __call__(self) -> Any:
        given = arguments.map_nested(arguments.widened, (self.args, self.kwargs))
        args, kwargs = for_jax(given, self.wrap)
        eager = jax.ensure_compile_time_eval() if self.eager else nullcontext()
        with ONE_AT_A_TIME, eager, MatchedCarries():
            return self.model(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        # A function is pickled by its name, under which only the original is found.
        return Call, (self.original or self.model, self.args, self.kwargs)

    def kept(self) -> Call:
        """Return a call on copies of all the data, which later edits cannot reach."""
        return replace(self.mapped(contents.snapshot), original=self.model)

    def mapped(self, change: Callable[[Any], object]) -> Call:
        """Apply `change` to each array, column and table that the arguments or the model hold."""
        args, kwargs, model = contents.Copier(change)((self.args, self.kwargs, self.model))
        return replace(self, model=model, args=args, kwargs=kwargs)

    def by_name(self) -> dict[str, Any]:
        """Return all the arguments by the names that the model gives them."""
        names = parameters_of(self.model)
        return {**dict(zip(names, self.args, strict=False)), **self.kwargs}

    def changed(self, changes: Mapping[str, Any] | None) -> Call:
        """Replace some arguments by name. A number stands for a whole column of it."""
        if changes is None:
            return self
        if not isinstance(changes, Mapping):
            raise StructureError("Give the model's new arguments as a dict, by name.")
        parameters, olds = parameters_of(self.model), self.by_name()
        positional = list(parameters)[: len(self.args)]
        args, kwargs = list(self.args), dict(self.kwargs)
        open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        for name, value in changes.items():
            if name not in parameters and not open_ended:
                raise unknown_site(name, parameters, "argument")
            old: Any = olds.get(name)
            if np.isscalar(value) and getattr(old, "shape", None):
                value = arguments.held_like(old, np.full(np.shape(old), value))
            elif arguments.is_table(old) and arguments.is_table(value):
                # A matrix product relies on the order of the columns.
                missing = [column for column in old.columns if column not in value.columns]
                if not missing:
                    value = value[list(old.columns)]
                elif self.wrap == Wrap.TABLES:
                    raise StructureError(f"The new table {name!r} lacks the columns {missing}.")
            if name in positional:
                args[positional.index(name)] = value
            else:
                kwargs[name] = value
        return replace(self, args=tuple(args), kwargs=kwargs)

    def on(self, function: Callable[..., Any]) -> Call:
        """Return the call of another function on the same arguments."""
        return replace(self, model=function, original=None)


def parameters_of(model: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """Return a model's parameters, without evaluating annotations that only a checker can."""
    return inspect.signature(model, annotation_format=Format.STRING).parameters


def unknown_site(name: str, known: Iterable[str], role: str = "site") -> StructureError:
    """Describe a name that is not in the model, with the nearest that is."""
    known = list(known)
    near = difflib.get_close_matches(str(name), known, n=1, cutoff=_LEAST_SIMILARITY)
    advice = f"Did you mean {near[0]!r}? " if near else ""
    return StructureError(f"The model has no {role} {name!r}. {advice}Its {role}s are {known}.")

"""A model with the arguments to run it on."""

import difflib
import inspect
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from remarg.errors import StructureError
from remarg.frontend import arguments, columns, contents

# numpyro keeps its handlers in one list for all threads, so only one may run a model at a time.
ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True)
class Call:
    """A model and the arguments to run it on.

    Attributes
    ----------
    eager
        Whether the model reads the values of `jnp` results.
    columns, tables
        Whether it passes such objects to JAX, as in `beta * column` and `table @ beta`.
    original
        The user's own model, if `model` is a copy of it.
    """

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    eager: bool = False
    columns: bool = False
    tables: bool = False
    original: Callable[..., Any] | None = None

    def __call__(self) -> Any:
        given = arguments.widened((self.args, dict(self.kwargs)))
        args, kwargs = columns.for_jax(given, columns=self.columns, tables=self.tables)
        with jax.ensure_compile_time_eval() if self.eager else nullcontext():
            return self.model(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A function is pickled by its name, under which only the original is found.
        return Call, (self.original or self.model, self.args, self.kwargs)

    def kept(self) -> "Call":
        """Return a call on copies of all the data, which later edits cannot reach."""
        model, args, kwargs = contents.kept((self.model, self.args, dict(self.kwargs)))
        return Call(model, args, kwargs, original=self.model)

    def data(self) -> list[Any]:
        """Return the arrays, columns and tables that the arguments or the model hold."""
        return contents.found_in((self.args, dict(self.kwargs), self.model))

    def with_data(self, changes: Mapping[int, Any]) -> "Call":
        """Replace some of `data`, by number."""
        args, kwargs, model = contents.replaced((self.args, dict(self.kwargs), self.model), changes)
        return replace(self, model=model, args=args, kwargs=kwargs)

    def by_name(self) -> dict[str, Any]:
        names = inspect.signature(self.model).parameters
        return {**dict(zip(names, self.args, strict=False)), **self.kwargs}

    def changed(self, changes: Mapping[str, Any] | None) -> "Call":
        """Replace some arguments by name. A number stands for a whole column of it."""
        if changes is None:
            return self
        if not isinstance(changes, Mapping):
            raise StructureError("Give the model's new arguments as a dict, by name.")
        parameters, olds = inspect.signature(self.model).parameters, self.by_name()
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
                if not (
                    missing := [column for column in old.columns if column not in value.columns]
                ):
                    value = value[list(old.columns)]
                elif self.tables:
                    raise StructureError(f"The new table {name!r} lacks the columns {missing}.")
            if name in positional:
                args[positional.index(name)] = value
            else:
                kwargs[name] = value
        return replace(self, args=tuple(args), kwargs=kwargs)

    def on(self, function: Callable[..., Any]) -> "Call":
        return replace(self, model=function, original=None)


def unknown_site(name: str, known: Iterable[str], role: str = "site") -> StructureError:
    """Describe a name that is not in the model, with the nearest that is."""
    known = list(known)
    near = difflib.get_close_matches(str(name), known, 1, 0.5)
    advice = f"Did you mean {near[0]!r}? " if near else ""
    return StructureError(f"The model has no {role} {name!r}. {advice}Its {role}s are {known}.")

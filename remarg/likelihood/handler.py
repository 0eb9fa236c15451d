"""The effect handler."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from numbers import Real
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers
from numpyro.primitives import Messenger, apply_stack

from remarg.errors import StructureError
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.marginal import evaluate
from remarg.likelihood.part import Options, Part
from remarg.likelihood.parts import Parts
from remarg.model.recorder import Message
from remarg.model.tracing import Call
from remarg.model.wrappers import unwrap
from remarg.quadrature.rules import GaussHermite

FACTOR = "marginal"


class marginalize(Messenger):
    """Integrate random effects out of a numpyro model, subject by subject.

    The result is a numpyro model, in which one factor named "marginal" replaces the effects and the
    observations that they reach. `bind` gives its likelihoods on some data. Under `Predictive` it
    is the original model, so it predicts for new subjects unless the samples hold the effects.

    Parameters
    ----------
    model
        An ordinary numpyro model.
    effects
        One site name or several. Discrete sites are summed over and continuous ones integrated.
    tol
        The bound on the error of each subject's log likelihood. By default 1e-6, or 1e-3 where a
        unit has four or more continuous effects and the integrand is not Gaussian.
    rule
        `Laplace()` or `GaussHermite(n)`, in place of the automatic rule and of its tolerance.
    counts
        For each subject, how many people share its data.
    weights
        For each subject, a sampling weight.
    subjects
        For observed sites that no effect reaches, ``{site: the subject of each row}``.
    coords, dims
        As in arviz; they name subjects and coefficients.

    Each of `counts`, `weights`, `subjects` and `coords` may be a function of the model's arguments.

    Examples
    --------
    >>> import numpy as np, numpyro, numpyro.distributions as dist, remarg
    >>> def model(y):
    ...     b = numpyro.sample("b", dist.Normal(6, 2))
    ...     numpyro.sample("y", dist.Normal(b, 1.5), obs=y)
    >>> np.exp(remarg.marginalize(model, "b").bind(8.0).marginal()).round(4)
    array([0.1159])
    """

    def __init__(
        self,
        model: Callable[..., Any],
        effects: str | Iterable[str],
        *,
        tol: float | None = None,
        rule: GaussHermite | None = None,
        counts: Any = None,
        weights: Any = None,
        subjects: Any = None,
        coords: Any = None,
        dims: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        names = (
            tuple(effects)
            if isinstance(effects, Iterable) and not isinstance(effects, str)
            else (effects,)
        )
        if not callable(model) or not all(isinstance(name, str) for name in names):
            raise StructureError("Call marginalize(model, effects) with a function and site names.")
        if tol is not None and not (isinstance(tol, Real) and 1e-13 <= tol < 1):
            raise StructureError(f"`tol` must be a number from 1e-13 to below 1, not {tol!r}.")
        if rule is not None and not isinstance(rule, GaussHermite):
            raise StructureError(
                f"`rule` must be remarg.Laplace() or remarg.GaussHermite(n), not {rule!r}."
            )
        options = Options(names, tol, rule, counts, weights, subjects, coords, dims)
        if isinstance(model, marginalize):
            inner, unset = (
                model.options,
                [f.name for f in fields(options) if getattr(options, f.name) is None],
            )
            inherited = {name: getattr(inner, name) for name in unset}
            model, options = model.fn, replace(options, effects=inner.effects + names, **inherited)
        super().__init__(model)
        self.options: Options = options

    def __enter__(self) -> None:
        raise StructureError("marginalize wraps a model function; it cannot be used in `with`.")

    def bind(self, *args: Any, **kwargs: Any) -> Likelihood:
        """Prove the model's structure on its arguments, and return its likelihoods."""
        part = Part(Call(self.fn, args, kwargs), self.options)
        part.marginal  # noqa: B018 - planned now, so that a design out of reach is refused now
        return Likelihood(Parts((part,)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if numpyro.get_mask() is False:
            return self.fn(*args, **kwargs)
        model = self.fn
        for condition in _outer_conditions():
            model = handlers.condition(
                model, **{"condition_fn" if callable(condition) else "data": condition}
            )
        part = Part(Call(model, args, kwargs), self.options)
        visible = _Visible(part)
        with suppress(_Done), visible:
            visible.check_done()
            part.traced.call()
        params = part.inputs(part.values("params", visible.values, visible.values, ()))
        result, _ = evaluate(part.marginal, params, part.effort)
        name, size = FACTOR + "_" * (FACTOR in part.traced.sites), len(part.subjects)
        with numpyro.plate(part.subjects.dim, size):
            numpyro.factor(name, result.weighted(part.marginal.multipliers)[:size])
        for site, terms in result.loose.items():
            numpyro.factor(f"{name} {site}", terms)
        return None


def _outer_conditions() -> list[Any]:
    """Ask the enclosing handlers what they condition on, as numpyro's own `scan` does."""
    asked: list[tuple[str, Any]] = []
    kwargs = {"rng_key": 0, "substitute_stack": asked}
    message = {
        "type": "control_flow",
        "fn": lambda **_: 0,
        "args": (),
        "kwargs": kwargs,
        "value": None,
    }
    try:
        apply_stack(message)
    except NotImplementedError:
        raise StructureError("Put the plate inside the model that marginalize wraps.") from None
    return [source for kind, source in asked if kind == "condition"]


class _Done(Exception):
    """Every site that outer handlers should see has been run."""


class _Visible(Messenger):
    """Shows outer handlers the sites that no effect reaches, and notes the parameters' values."""

    def __init__(self, part: Part) -> None:
        super().__init__()
        self._traced = traced = part.traced
        self._hidden = part.hidden
        self._waiting = set(traced.sites) - self._hidden
        self.values: dict[str, Any] = {}

    def check_done(self) -> None:
        if not self._waiting:
            raise _Done

    def process_message(self, msg: Message) -> None:
        if msg["type"] not in ("sample", "deterministic", "param"):
            return
        name = msg["name"]
        if name in self._hidden or (msg["type"] == "param" and name not in self._traced.sites):
            msg["stop"] = True
            if msg["type"] == "sample" and msg["value"] is None:
                blank = np.zeros(self._traced.sites[name].shape)
                dtype = self._traced.graph.dtypes[self._traced.vars["value", name]]
                msg["value"] = jnp.asarray(unwrap(msg["fn"]).support.feasible_like(blank), dtype)
        elif msg["type"] == "sample" and self._traced.varies("prior", name):
            msg["fn"] = msg["fn"].mask(False)  # its density is inside the integral

    def postprocess_message(self, msg: Message) -> None:
        name = msg.get("name")
        if msg["type"] != "plate" and name in self._waiting:
            if self._traced.sites[name].kind in ("parameter", "param"):
                self.values[name] = msg["value"]
            self._waiting.discard(name)
            self.check_done()

"""The effect handler."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from numbers import Real
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.primitives import Messenger

from remarg.errors import StructureError
from remarg.frontend import contents
from remarg.frontend.call import Call
from remarg.frontend.recorder import Message
from remarg.frontend.sites import FITTED, Aspect
from remarg.frontend.wrappers import unwrap
from remarg.integrate.fixed_rules import GaussHermite
from remarg.likelihood.bound import BoundModel, Options, bind
from remarg.likelihood.hazards import with_hazards_checked
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.outer import with_outer_handlers
from remarg.likelihood.parts import Parts
from remarg.terms import sizes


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
        For observed rows that no effect reaches and no plate gives a subject, ``{site: the subject
        of each row}``, or ``{site: None}`` if they are nobody's.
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
        given = {f.name: getattr(self.options, f.name) for f in fields(self.options)}
        data = contents.kept({name: value for name, value in given.items() if not callable(value)})
        part = bind(Call(self.fn, args, kwargs).kept(), replace(self.options, **data))
        part.integrals.marginal  # noqa: B018 - planned now, so that a design out of reach is refused now
        return Likelihood(Parts((part,)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if numpyro.get_mask() is False:
            return self.fn(*args, **kwargs)
        traced = with_outer_handlers(Call(self.fn, args, kwargs), self.options.effects)
        # The caller compiles this into a program of its own, so padding would share nothing.
        part = replace(bind(traced.call, self.options, traced=traced), size=sizes.even)
        visible = _Visible(part)
        with suppress(_Done), visible:
            visible.check_done()
            part.traced.call()
        params = part.inputs(part.values("params", visible.values, visible.values, ()))
        result, total = part.integrals.evaluate(params)
        result, _ = with_hazards_checked(part, params, result, total)
        name, size = factor_name(part), len(part.subjects)
        with numpyro.plate(part.subjects.dim, size):
            numpyro.factor(name, result.weighted(part.subjects.multipliers))
        for site, terms in result.unowned.items():
            numpyro.factor(f"{name} {site}", terms)
        return None


def factor_name(part: BoundModel) -> str:
    """Return the name of the factor that stands for the effects and the observations."""
    return "marginal" + "_" * ("marginal" in part.traced.sites)


class _Done(Exception):
    """Every site that outer handlers should see has been run."""


class _Visible(Messenger):
    """Shows outer handlers the sites that no effect reaches, and notes the parameters' values."""

    def __init__(self, part: BoundModel) -> None:
        super().__init__()
        self._traced = traced = part.traced
        self._hidden = part.hidden
        self._waiting = set(traced.sites) - self._hidden
        self._messages: dict[str, Message] = {}
        self.values: dict[str, Any] = {}

    def check_done(self) -> None:
        if not self._waiting:
            raise _Done

    def process_message(self, msg: Message) -> None:
        if msg["type"] not in ("sample", "deterministic", "param"):
            return
        name = msg["name"]
        # An outer `scope` renames a message, and an outer `do` sends a copy after the original.
        self._messages.setdefault(name, msg)
        if name in self._hidden:
            msg["stop"] = True
            if msg["type"] == "sample" and msg["value"] is None:
                blank = np.zeros(self._traced.sites[name].shape)
                dtype = self._traced.graph.dtypes[self._traced.vars[Aspect.VALUE, name]]
                msg["value"] = jnp.asarray(unwrap(msg["fn"]).support.feasible_like(blank), dtype)
        elif msg["type"] == "sample" and self._traced.varies(Aspect.PRIOR, name):
            msg["fn"] = msg["fn"].mask(False)  # its density is inside the integral

    def postprocess_message(self, msg: Message) -> None:
        name = next((name for name in self._waiting if self._messages.get(name) is msg), None)
        if name is not None:
            if self._traced.sites[name].kind in FITTED:
                self.values[name] = msg["value"]
            self._waiting.discard(name)
            self.check_done()

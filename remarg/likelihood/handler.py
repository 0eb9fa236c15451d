"""The numpyro handler `marginalize`.

Takes a model and the names of its effects. Called, it is a numpyro model with the effects
integrated out; `bind` returns its `Likelihood` on some data.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Real

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.primitives import Messenger

from remarg.errors import StructureError
from remarg.frontend import contents
from remarg.frontend.call import Call
from remarg.frontend.carries import MatchedCarries
from remarg.frontend.origins import Message
from remarg.frontend.sites import FITTED, Aspect
from remarg.frontend.wrappers import unwrap
from remarg.integrate.fixed_rules import GaussHermite
from remarg.likelihood.bound import BoundModel, Options, bind
from remarg.likelihood.hazards import with_hazards_checked
from remarg.likelihood.likelihood import Likelihood
from remarg.likelihood.outer import with_outer_handlers
from remarg.likelihood.parts import Parts
from remarg.terms import sizes

_LEAST_TOL = 1e-13  # below this, the rounding in a float64 log likelihood may exceed the tolerance


class marginalize(Messenger):
    """Integrate random effects out of a numpyro model, subject by subject.

    The result is a numpyro model, in which one factor named "marginal" replaces the effects and the
    observations that they reach. `bind` gives its likelihoods on some data. Under `Predictive` it
    is the original model, so it predicts for new subjects unless the samples hold the effects.

    Parameters
    ----------
    model : callable
        An ordinary numpyro model. If it is itself made by `marginalize`, the effects of both are
        integrated out, and the options not given here are taken from it.
    effects : str or iterable of str
        One site name or several. Discrete sites are summed over and continuous ones integrated.
    tol : float, optional
        The bound on the error of each subject's log likelihood, from 1e-13 to below 1. By default
        1e-6, or 1e-3 where a unit has four or more continuous effects and the integrand is not
        Gaussian. For crossed effects it is 1e-3 for each of a block's effects outside its largest
        factor.
    rule : Laplace or GaussHermite, optional
        A fixed rule, in place of the automatic one and of its tolerance.
    counts : array_like of int or callable, optional
        For each subject, how many people share its data.
    weights : array_like or callable, optional
        For each subject, a sampling weight.
    subjects : dict or callable, optional
        For observed rows that no effect reaches and no plate gives a subject, ``{site: the subject
        of each row}``, or ``{site: None}`` if they are nobody's.
    coords : dict or callable, optional
        The labels along each dimension, as in arviz. They name subjects and coefficients.
    dims : dict, optional
        The dimensions of each site, as in arviz. By default, the names of its plates.

    Raises
    ------
    StructureError
        If `model`, `effects`, `tol` or `rule` is not of the kind described. The model and the other
        options are checked once there are data.

    See Also
    --------
    Likelihood : What `bind` returns.

    Notes
    -----
    Where `counts`, `weights`, `subjects` or `coords` is callable, it is called with the model's
    arguments, so that one handler serves many data sets.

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
        model: Callable[..., object],
        effects: str | Iterable[str],
        *,
        tol: float | None = None,
        rule: GaussHermite | None = None,
        counts: object = None,
        weights: object = None,
        subjects: object = None,
        coords: object = None,
        dims: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        several = isinstance(effects, Iterable) and not isinstance(effects, str)
        names: tuple = tuple(effects) if several else (effects,)
        if not callable(model) or not all(isinstance(name, str) for name in names):
            raise StructureError("Call marginalize(model, effects) with a function and site names.")
        if tol is not None and not (isinstance(tol, Real) and _LEAST_TOL <= tol < 1):
            raise StructureError(
                f"`tol` must be a number from {_LEAST_TOL} to below 1, not {tol!r}."
            )
        if rule is not None and not isinstance(rule, GaussHermite):
            raise StructureError(
                f"`rule` must be remarg.Laplace() or remarg.GaussHermite(n), not {rule!r}."
            )
        options = Options(names, tol, rule, counts, weights, subjects, coords, dims)
        if isinstance(model, marginalize):
            given = {name: value for name, value in vars(options).items() if value is not None}
            given["effects"] = model.options.effects + names
            model, options = model.fn, replace(model.options, **given)
        super().__init__(model)
        self.options: Options = options

    def __enter__(self) -> None:
        raise StructureError("marginalize wraps a model function; it cannot be used in `with`.")

    def bind(self, *args: object, **kwargs: object) -> Likelihood:
        """Prove the model's structure on its arguments, and return its likelihoods.

        The data are copied, so a later change to them does not affect the result.

        Parameters
        ----------
        *args, **kwargs
            The model's arguments, with its outcomes observed.

        Returns
        -------
        Likelihood
            The model on these data, as a function of its parameters.

        Raises
        ------
        StructureError
            If the model does not run on the data, an effect is not a latent sample site, the
            likelihood is not a product over subjects, or the data or the options are invalid.
        AccuracyError
            If no rule for these effects is within reach.

        Examples
        --------
        >>> import remarg
        >>> from remarg_models import environment
        >>> remarg.marginalize(environment.model, "u").bind(**environment.data())
        Likelihood(4 subjects; u integrated out)
        """
        given = {name: value for name, value in vars(self.options).items() if not callable(value)}
        data = contents.Copier(contents.snapshot)(given)
        part = bind(Call(self.fn, args, kwargs).kept(), replace(self.options, **data))
        # Plan the integral now, so that a design that is out of reach is refused now.
        part.integrals.integrators  # noqa: B018
        return Likelihood(Parts((part,)))

    def __call__(self, *args: object, **kwargs: object) -> object:
        """Run the numpyro model in which the effects are integrated out."""
        if numpyro.get_mask() is False:  # as under Predictive, which wants draws and no density
            return MatchedCarries(self.fn)(*args, **kwargs)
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
        name = factor_name(part)
        with numpyro.plate(part.subjects.dim, len(part.subjects)):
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
        self._part, self._waiting = part, set(part.sites) - part.hidden
        self._messages: dict[str, Message] = {}
        self.values: dict[str, object] = {}

    def check_done(self) -> None:
        if not self._waiting:
            raise _Done

    def process_message(self, msg: Message) -> None:
        if msg["type"] not in ("sample", "deterministic", "param"):
            return
        name = msg["name"]
        # An outer `scope` renames a message, and an outer `do` sends a copy after the original.
        self._messages.setdefault(name, msg)
        if name in self._part.hidden:
            msg["stop"] = True
            if msg["type"] == "sample" and msg["value"] is None:
                blank = np.zeros(self._part.sites[name].shape)
                value = unwrap(msg["fn"]).support.feasible_like(blank)
                msg["value"] = jnp.asarray(value, self._part.dtype(name))
        elif msg["type"] == "sample" and self._part.traced.varies(Aspect.PRIOR, name):
            msg["fn"] = msg["fn"].mask(False)  # its density is inside the integral

    def postprocess_message(self, msg: Message) -> None:
        name = next((name for name in self._waiting if self._messages.get(name) is msg), None)
        if name is not None:
            if self._part.sites[name].kind in FITTED:
                self.values[name] = msg["value"]
            self._waiting.discard(name)
            self.check_done()

"""The errors that remarg raises. Each message names the site or the subject, and the remedy."""


class RemargError(Exception):
    """Base of every error that remarg raises about a model, its data or a fit.

    It is raised itself if JAX's float64 has been turned off.

    See Also
    --------
    StructureError, AccuracyError, FitError

    Examples
    --------
    >>> import remarg
    >>> from remarg_models import environment
    >>> try:
    ...     environment.likelihood(tol=-1)
    ... except remarg.RemargError as error:
    ...     print(type(error).__name__)
    StructureError
    """


class StructureError(RemargError, ValueError):
    """The model, the data or an argument does not have the form claimed.

    A model that couples its subjects, an observation outside its support and a misspelt site are
    all of this kind. It is also a `ValueError`.

    Examples
    --------
    >>> import remarg
    >>> from remarg_models import environment
    >>> remarg.marginalize(environment.model, "uu").bind(**environment.data())  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    remarg.errors.StructureError: The model has no site 'uu'. Did you mean 'u'? ...
    """


class AccuracyError(RemargError):
    """An integral did not reach its tolerance.

    Under `jax.jit` or `jax.vmap`, where nothing can be raised, the result is NaN instead.

    Examples
    --------
    Quadrature converges too slowly on an integrand with a jump:

    >>> import numpyro, numpyro.distributions as dist, remarg
    >>> def model(y):
    ...     b = numpyro.sample("b", dist.Normal())
    ...     numpyro.sample("y", dist.Normal(2.0 * (b > 0.3)), obs=y)
    >>> remarg.marginalize(model, "b").bind(1.5).marginal()  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    remarg.errors.AccuracyError: The integral for subject 0 did not reach tol=1e-06 ...
    """


class FitError(RemargError):
    """There is no estimate to report.

    The data may not identify a parameter, or the search for the maximum may not have converged.

    Examples
    --------
    >>> import numpy as np, numpyro, numpyro.distributions as dist, remarg
    >>> def model(y):
    ...     unused = numpyro.sample("unused", dist.Normal())
    ...     with numpyro.plate("subject", len(y)):
    ...         numpyro.sample("y", dist.Normal(numpyro.sample("b", dist.Normal())), obs=y)
    >>> lik = remarg.marginalize(model, "b").bind(np.array([0.3, -1.2]))
    >>> remarg.fit_ml(lik)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    remarg.errors.FitError: The data do not identify ...
    """

"""A distribution on a finite set of numbers.

Takes the numbers and their probabilities. As an effect's prior it is summed over exactly.
"""

import copy
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from remarg.distributions.arguments import ArrayLike, as_numbers, common_shape, require

# numpyro's own allowance on the sum of a simplex.
SUM_TOLERANCE = 1e-6


class FiniteSet(constraints.Constraint):
    """The numbers on the last axis of ``values``."""

    is_discrete = True

    def __init__(self, values: jax.Array) -> None:
        self.values = values

    def __call__(self, x: ArrayLike) -> jax.Array:
        return (jnp.asarray(x)[..., None] == self.values).any(axis=-1)

    def __repr__(self) -> str:
        return f"FiniteSet(values={self.values})"

    def feasible_like(self, prototype: ArrayLike) -> jax.Array:
        return jnp.broadcast_arrays(self.values[..., 0], jnp.asarray(prototype))[0]

    def tree_flatten(self) -> tuple[tuple[jax.Array], tuple[tuple[str], dict[str, object]]]:
        return (self.values,), (("values",), {})


class Discrete(Distribution):
    """A distribution on a finite set of numbers: ``P(X = values[k]) = probs[k]``.

    Unlike a ``Categorical`` label, the draw is a quantity, so it has a mean and can enter a
    linear predictor as it is.

    Parameters
    ----------
    values : array_like, shape (..., K)
        The support points. The probabilities of equal points add up. Integers stay integers.
    probs : array_like, shape (..., K)
        Their probabilities, which sum to one over the last axis.
    validate_args : bool, optional
        Whether to check the arguments, and the values given to `log_prob`. As in numpyro.

    Raises
    ------
    ValueError
        If the shapes do not match or, when validating, a point is not finite or the probabilities
        are negative or do not sum to one.
    TypeError
        If an argument does not hold numbers.

    Examples
    --------
    >>> from remarg import Discrete
    >>> effect = Discrete([-0.5, 1.5], [0.5, 0.5])
    >>> float(effect.mean), float(effect.variance)
    (0.5, 1.0)
    >>> round(float(effect.log_prob(1.5)), 4)
    -0.6931
    """

    arg_constraints: ClassVar[dict[str, object]] = {
        "values": constraints.real_vector,
        "probs": constraints.simplex,
    }
    pytree_data_fields = ("_values", "_probs")
    has_enumerate_support = True

    _validate_args: bool

    def __init__(
        self, values: ArrayLike, probs: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        values, probs = as_numbers(values, "values"), as_numbers(probs, "probs")
        if not values.shape or values.shape[-1:] != probs.shape[-1:] or not values.shape[-1]:
            raise ValueError(
                "`values` and `probs` must list the same one or more points on their last axis, "
                f"but their shapes are {values.shape} and {probs.shape}."
            )
        shape = common_shape(values=values.shape, probs=probs.shape)
        validate = self._validate_args if validate_args is None else validate_args
        if validate:
            total = probs.sum(axis=-1)
            require((values > -np.inf) & (values < np.inf), values, "`values` must be finite")
            require(probs >= 0, probs, "`probs` must not be negative or NaN")
            require(abs(total - 1) < SUM_TOLERANCE, total, "`probs` must sum to 1")
        self._values = jnp.asarray(values)
        self._probs = jnp.asarray(probs, dtype=float)
        super().__init__(batch_shape=shape[:-1], validate_args=False)
        self._validate_args = validate

    @property
    def values(self) -> jax.Array:
        """The support points, of shape ``batch_shape + (K,)``."""
        return jnp.broadcast_to(self._values, self.batch_shape + self._values.shape[-1:])

    @property
    def probs(self) -> jax.Array:
        """The probability of each point, of shape ``batch_shape + (K,)``."""
        return jnp.broadcast_to(self._probs, self.batch_shape + self._probs.shape[-1:])

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> FiniteSet:
        """The set of the points, as a numpyro constraint."""
        return FiniteSet(self._values)

    @property
    def mean(self) -> jax.Array:
        """The mean, of shape ``batch_shape``."""
        return (self.probs * self.values).sum(axis=-1)

    @property
    def variance(self) -> jax.Array:
        """The variance, of shape ``batch_shape``."""
        return (self.probs * (self.values - self.mean[..., None]) ** 2).sum(axis=-1)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Draw points at random.

        Parameters
        ----------
        key : jax.Array
            A JAX random key.
        sample_shape : tuple of int, default ()
            The shape of the independent draws.

        Returns
        -------
        jax.Array, shape ``sample_shape + batch_shape``
        """
        shape = self.shape(sample_shape)
        index = jax.random.categorical(key, jnp.log(self.probs), shape=shape)
        values = jnp.broadcast_to(self.values, shape + self.values.shape[-1:])
        return jnp.take_along_axis(values, index[..., None], axis=-1)[..., 0]

    @validate_sample
    def log_prob(self, value: ArrayLike) -> jax.Array:
        """Return the log probability of each value.

        Parameters
        ----------
        value : array_like
            Numbers that broadcast against ``batch_shape``.

        Returns
        -------
        jax.Array
            Minus infinity for a number that is not exactly one of the points.
        """
        matches = jnp.asarray(value)[..., None] == self.values
        return jnp.log(jnp.where(matches, self.probs, 0.0).sum(axis=-1))

    def enumerate_support(self, expand: bool = True) -> jax.Array:
        """Return the points on a leading axis. A repeated point is listed each time.

        Parameters
        ----------
        expand : bool, default True
            Whether to broadcast the points to the whole batch.

        Returns
        -------
        jax.Array, shape ``(K,) + batch_shape``
            Unless `expand`, an axis along which the points do not vary may have length 1.
        """
        values = self.values if expand else self._values
        shape = (1,) * (len(self.batch_shape) + 1 - values.ndim) + values.shape
        return jnp.moveaxis(values.reshape(shape), -1, 0)

    def expand(self, batch_shape: Sequence[int]) -> Discrete:
        """Return the same distribution with a larger batch shape.

        Parameters
        ----------
        batch_shape : sequence of int
            A shape to which the present one broadcasts.

        Returns
        -------
        Discrete
        """
        # numpyro's wrapper can enumerate only a support that the whole batch shares.
        expanded = copy.copy(self)
        expanded._batch_shape = super().expand(batch_shape).batch_shape
        return expanded

"""An event time given by its hazard, with censoring and delayed entry.

Takes a log hazard as a function of time. Gives the likelihood of observed times, survival
probabilities and draws, with the cumulative hazard integrated by a `TimeRule`.
"""

import copy
from collections.abc import Callable, Sequence
from numbers import Integral

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from numpyro.distributions import Distribution, constraints

from remarg.distributions.arguments import ArrayLike, as_numbers, common_shape, require
from remarg.distributions.time_rule import TimeRule, positive_time
from remarg.ir.types import AnyArray

# Sampling walks through the decades of time, so that no unit of time is assumed.
FIRST_DECADE, LAST_DECADE = -30, 30
EARLIEST_DRAW = 1e-250  # stands for a time of 0, which has no logarithm to bisect
BISECTIONS = 52  # one for each bit of a float64's fraction

# The decade, its two ends, the hazard still to accumulate at its start, and who is done.
Search = tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]


class EventTime(Distribution):
    r"""The time to an event, for any log hazard written as a function of time.

    With :math:`H(a, b) = \int_a^b h(t)\,dt`, the likelihood of an observed time :math:`T` is
    :math:`\exp(-H(\text{entry}, T))` times

    - :math:`h(T)`, for an event at :math:`T`;
    - 1, for a time censored at :math:`T`;
    - :math:`1 - \exp(-H(T, \text{upper}))`, for an event between :math:`T` and ``upper``.

    Parameters
    ----------
    log_hazard : callable
        Maps an array of times to the log hazard, elementwise, using ``jax.numpy``. The trailing
        axes of the times are the batch shape and quadrature nodes come first, so
        ``lambda t: a + b * t`` is right for ``a`` and ``b`` with one entry per subject.
    event : array_like, default True
        1 where the event happened and 0 where the time is right-censored.
    entry : array_like, default 0
        When observation began. Everything is conditional on no event before it.
    upper : array_like, optional
        For interval censoring: the event happened after the observed time and by ``upper``.
        Equal bounds mean an exact time, and ``inf`` means right censoring. For left censoring,
        observe the time ``entry``. It is ignored where ``event`` is 0.
    breaks : array_like, optional
        Increasing times, on the last axis, at which the hazard jumps or has a kink: the knots
        of a piecewise hazard or a spline, or each subject's time of a change of treatment.
    nodes : int, default 32
        Quadrature nodes from each break to the next.
    validate_args : bool, optional
        Whether to check the arguments, and the times given to `log_prob`. As in numpyro.

    Raises
    ------
    TypeError
        If `log_hazard` is not callable, or another argument does not hold numbers.
    ValueError
        If the shapes do not broadcast, `nodes` is not a positive integer or, when validating,
        `event` is not 0 or 1, or a time is negative or out of order.

    Notes
    -----
    The default rule gives the cumulative hazard to a relative 1e-8 for a Weibull hazard of
    shape 0.2 to 5 times ``exp(c * t)``, with ``abs(c * T)`` up to 10, for any entry time and
    unit of time. No fixed rule is right for every hazard: `integration_error` says whether
    this one needs ``breaks`` or more ``nodes``.

    With a random effect in the hazard, ``entry`` conditions on survival given the effect, so
    the effect's distribution is that among the subjects who entered.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> from remarg import EventTime
    >>> weibull = EventTime(lambda t: jnp.log(0.5) - 0.5 * jnp.log(t), event=[1, 0])
    >>> [round(float(x), 4) for x in weibull.log_prob(4.0)]
    [-3.3863, -2.0]
    """

    pytree_data_fields = ("log_hazard", "event", "entry", "upper", "breaks")
    pytree_aux_fields = ("_rule",)

    def __init__(
        self,
        log_hazard: Callable[[jax.Array], ArrayLike],
        *,
        event: ArrayLike = True,
        entry: ArrayLike = 0.0,
        upper: ArrayLike | None = None,
        breaks: ArrayLike | None = None,
        nodes: int = 32,
        validate_args: bool | None = None,
    ) -> None:
        if not callable(log_hazard):
            raise TypeError(
                "`log_hazard` must be a function of time, such as `lambda t: a + b * t`; "
                f"got {type(log_hazard).__name__}."
            )
        if not isinstance(nodes, Integral) or nodes < 1:
            raise ValueError(f"`nodes` must be a positive integer; got {nodes!r}.")
        hazard = log_hazard if isinstance(log_hazard, Partial) else Partial(log_hazard)
        self.log_hazard: Partial = hazard
        self.event: AnyArray = as_numbers(event, "event")
        self.entry: AnyArray = as_numbers(entry, "entry")
        self.upper: AnyArray | None = None if upper is None else as_numbers(upper, "upper")
        self.breaks: AnyArray | None = None if breaks is None else as_numbers(breaks, "breaks")
        if self.breaks is not None and not self.breaks.shape:
            self.breaks = self.breaks[None]
        self._rule: TimeRule = TimeRule(int(nodes))
        super().__init__(batch_shape=self._find_batch_shape(), validate_args=validate_args)
        if self._validate_args:
            self._check_data()

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        """The times from ``entry`` on."""
        return constraints.greater_than_eq(self.entry)

    def cumulative_hazard(self, value: ArrayLike) -> jax.Array:
        """Return the integral of the hazard from ``entry`` to each time.

        Parameters
        ----------
        value : array_like
            Finite times, which broadcast against ``batch_shape``.

        Returns
        -------
        jax.Array
            The cumulative hazard, which is 0 before entry.

        Examples
        --------
        >>> from remarg import EventTime
        >>> unit = EventTime(lambda t: 0 * t)  # a hazard of 1
        >>> round(float(unit.cumulative_hazard(2.0)), 4)
        2.0
        """
        return self._integrate(self.entry, self._as_times(value), self._rule)

    def log_survival(self, value: ArrayLike) -> jax.Array:
        """Return the log probability of no event by each time, given none by ``entry``.

        Parameters
        ----------
        value : array_like
            Finite times, which broadcast against ``batch_shape``.

        Returns
        -------
        jax.Array
            Minus the cumulative hazard.

        Examples
        --------
        >>> from remarg import EventTime
        >>> unit = EventTime(lambda t: 0 * t)  # a hazard of 1
        >>> round(float(unit.log_survival(2.0)), 4)
        -2.0
        """
        return -self.cumulative_hazard(value)

    def cdf(self, value: ArrayLike) -> jax.Array:
        """Return the probability of the event by each time, given none by ``entry``.

        Parameters
        ----------
        value : array_like
            Finite times, which broadcast against ``batch_shape``.

        Returns
        -------
        jax.Array
            One minus the probability of survival.

        Examples
        --------
        >>> from remarg import EventTime
        >>> unit = EventTime(lambda t: 0 * t)  # a hazard of 1
        >>> round(float(unit.cdf(2.0)), 4)
        0.8647
        """
        return -jnp.expm1(self.log_survival(value))

    def cumulative_incidence(
        self, start: ArrayLike, stop: ArrayLike, rivals: Sequence[EventTime]
    ) -> jax.Array:
        r"""Return the probability that this event is the first to come, and comes by ``stop``.

        Given no event of any cause by ``start``, it is the integral from there to ``stop`` of
        :math:`h(t) \exp(-\sum_k H_k(\text{start}, t))`, over this cause and its ``rivals``.

        Parameters
        ----------
        start, stop : array_like
            Finite times. `stop` must broadcast to the shape of `start` and the batch.
        rivals : sequence of EventTime
            The competing causes.

        Returns
        -------
        jax.Array
            The cumulative incidence of this cause.

        Examples
        --------
        >>> from remarg import EventTime
        >>> unit = EventTime(lambda t: 0 * t)  # a hazard of 1
        >>> round(float(unit.cumulative_incidence(0.0, 1.0, [unit])), 4)
        0.4323
        """
        causes = [self, *rivals]
        shape = jnp.broadcast_shapes(*(law.batch_shape for law in causes), np.shape(start))
        start, stop = (jnp.broadcast_to(jnp.asarray(t, float), shape) for t in (start, stop))
        listed = [law.breaks for law in causes if law.breaks is not None]
        each = [jnp.broadcast_to(jnp.asarray(b, float), (*shape, b.shape[-1])) for b in listed]
        breaks = jnp.sort(jnp.concatenate(each, axis=-1)) if each else None
        times, log_weights = self._rule.place(start, stop, breaks)
        passed = sum(law._integrate(start, times, law._rule) for law in causes)
        return jnp.exp(log_weights + jnp.asarray(self.log_hazard(times)) - passed).sum(axis=0)

    def log_prob(self, value: ArrayLike) -> jax.Array:
        """Return the log likelihood of the observed times, with their censoring.

        Parameters
        ----------
        value : array_like
            Finite times, which broadcast against ``batch_shape``.

        Returns
        -------
        jax.Array
            Minus infinity for a time before ``entry``, or for an event after ``upper``.

        Raises
        ------
        ValueError
            When validating, if a time is infinite or the shapes do not broadcast.

        Examples
        --------
        >>> from remarg import EventTime
        >>> unit = EventTime(lambda t: 0 * t)  # a hazard of 1
        >>> round(float(unit.log_prob(2.0)), 4)
        -2.0
        """
        if self._validate_args:
            self._check_times(as_numbers(value, "value"))
        return self._log_prob(self._as_times(value), self._rule)

    def integration_error(self, value: ArrayLike) -> jax.Array:
        """Return how far each entry of `log_prob` is from its value by a much finer rule.

        Parameters
        ----------
        value : array_like
            Finite times, which broadcast against ``batch_shape``.

        Returns
        -------
        jax.Array
            Absolute differences. Large ones call for ``breaks`` or more ``nodes``.

        Examples
        --------
        >>> from remarg import EventTime
        >>> unit = EventTime(lambda t: 0 * t)  # a hazard of 1
        >>> round(float(unit.integration_error(2.0)), 4)
        0.0
        """
        time = self._as_times(value)
        coarse, fine = (self._log_prob(time, rule) for rule in (self._rule, self._rule.refined()))
        return jnp.where(coarse == fine, 0.0, jnp.abs(coarse - fine))

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        """Draw uncensored event times after ``entry``, ignoring ``event`` and ``upper``.

        Parameters
        ----------
        key : jax.Array
            A JAX random key.
        sample_shape : tuple of int, default ()
            The shape of the independent draws.

        Returns
        -------
        jax.Array, shape ``sample_shape + batch_shape``
            A draw is ``inf`` where the hazard has not accumulated enough by time 1e30.
        """
        return self._time_of(jax.random.exponential(key, self.shape(sample_shape)))

    def expand(self, batch_shape: Sequence[int]) -> EventTime:
        """Return the same distribution with a larger batch shape.

        Parameters
        ----------
        batch_shape : sequence of int
            A shape to which the present one broadcasts.

        Returns
        -------
        EventTime
        """
        # numpyro's wrapper would hide the survival methods of a site inside a plate.
        expanded = copy.copy(self)
        expanded._batch_shape = super().expand(batch_shape).batch_shape
        return expanded

    def _find_batch_shape(self) -> tuple[int, ...]:
        shapes = {"event": self.event.shape, "entry": self.entry.shape}
        if self.upper is not None:
            shapes["upper"] = self.upper.shape
        if self.breaks is not None:
            shapes["breaks[..., 0]"] = self.breaks.shape[:-1]
        times = jax.ShapeDtypeStruct(common_shape(**shapes), jnp.result_type(float))
        hazard = jax.eval_shape(lambda t: jnp.asarray(self.log_hazard(t)), times)
        return common_shape(log_hazard=hazard.shape, **shapes)

    def _check_data(self) -> None:
        event, entry, upper, breaks = self.event, self.entry, self.upper, self.breaks
        require((event == 0) | (event == 1), event, "`event` must be 1 (event) or 0 (censored)")
        require((entry >= 0) & (entry < np.inf), entry, "`entry` must be finite and not negative")
        if upper is not None:
            message = "Where `event` is 1, `upper` must be a time from `entry` on, or inf"
            require((event == 0) | (upper >= entry), upper, message)
        if breaks is not None:
            require(breaks == breaks, breaks, "`breaks` must not be NaN")
            later = breaks[..., 1:]
            require(later >= breaks[..., :-1], later, "`breaks` must be in increasing order")

    def _check_times(self, time: AnyArray) -> None:
        common_shape(value=time.shape, EventTime=self.batch_shape)
        require(time != np.inf, time, "An observed time must be finite: censor it with `event=0`")
        if isinstance(time, np.ndarray) and isinstance(self.entry, np.ndarray):
            self._validate_sample(time)

    def _as_times(self, value: ArrayLike) -> jax.Array:
        time = jnp.asarray(value, dtype=float)
        return jnp.broadcast_to(time, jnp.broadcast_shapes(time.shape, self.batch_shape))

    def _integrate(self, start: AnyArray, stop: jax.Array, rule: TimeRule) -> jax.Array:
        breaks = None if self.breaks is None else jnp.asarray(self.breaks, dtype=float)
        start = jnp.broadcast_to(jnp.asarray(start, dtype=float), stop.shape)
        times, log_weights = rule.place(start, stop, breaks)
        return jnp.exp(log_weights + jnp.asarray(self.log_hazard(times))).sum(axis=0)

    def _log_prob(self, time: jax.Array, rule: TimeRule) -> jax.Array:
        event = jnp.asarray(self.event) != 0
        exact, possible = event, time >= self.entry
        log_prob = -self._integrate(self.entry, time, rule)
        if self.upper is not None:
            upper = jnp.asarray(self.upper, dtype=float)
            exact = event & (upper == time)
            possible &= ~event | (upper >= time)
            bounded = event & (upper > time) & (upper < jnp.inf)
            inside = self._integrate(time, jnp.where(bounded, upper, time), rule)
            log_chance = jnp.log(-jnp.expm1(-jnp.where(bounded, inside, 1.0)))
            log_prob += jnp.where(bounded, log_chance, 0.0)
        log_hazard = jnp.asarray(self.log_hazard(jnp.where(exact, time, positive_time(time))))
        return jnp.where(possible, log_prob + jnp.where(exact, log_hazard, 0.0), -jnp.inf)

    def _time_of(self, target: jax.Array) -> jax.Array:
        """Solve ``cumulative_hazard(t) == target``: find the decade, then bisect in log time."""
        entry = jax.lax.stop_gradient(jnp.broadcast_to(self._as_times(self.entry), target.shape))

        def hazard_between(start: jax.Array, stop: jax.Array) -> jax.Array:
            return jax.lax.stop_gradient(self._integrate(start, stop, self._rule))

        def searching(state: Search) -> jax.Array:
            decade, *_, found = state
            return (decade <= LAST_DECADE) & ~found.all()

        def next_decade(state: Search) -> Search:
            decade, start, stop, remaining, found = state
            stop = jnp.where(found, stop, jnp.maximum(10.0**decade, entry))
            left = remaining - hazard_between(start, stop)
            found |= ~(left > 0)
            start = jnp.where(found, start, stop)
            # A NaN hazard ends the search and is carried into the draw.
            remaining = jnp.where(left <= 0, remaining, left)
            return decade + 1, start, stop, remaining, found

        nobody = jnp.zeros_like(entry, bool)
        first = (jnp.asarray(float(FIRST_DECADE)), entry, entry, target, nobody)
        _, start, stop, remaining, found = jax.lax.while_loop(searching, next_decade, first)

        def bisect(_: int, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            low, high = bracket
            middle = jnp.sqrt(low) * jnp.sqrt(high)
            too_soon = hazard_between(start, middle) < remaining
            return jnp.where(too_soon, middle, low), jnp.where(too_soon, high, middle)

        bracket = (jnp.maximum(start, EARLIEST_DRAW), stop)
        _, time = jax.lax.fori_loop(0, BISECTIONS, bisect, bracket)
        return jnp.where(jnp.isnan(remaining), jnp.nan, jnp.where(found, time, jnp.inf))

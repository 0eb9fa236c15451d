"""Properties that hold for every generated model. `generated.py` has the long run."""

from dataclasses import replace

import numpy as np
import pytest
from generated import COUPLINGS, SHAPES, TOL, errors, generate
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from oracles import assert_close

import remarg

SEEDS = st.integers(0, 2**32 - 1)


def examples(count):
    # A seed has no simpler form to shrink to, and each attempt would cost a compilation.
    return settings(
        max_examples=count, derandomize=True, deadline=None, database=None, phases=[Phase.generate]
    )


@pytest.mark.parametrize(("slope", "count"), [(False, 5), (True, 2)], ids=["one", "two effects"])
def test_value_and_gradient_match_the_oracle(slope, count):
    @examples(count)
    @given(SEEDS)
    def check(seed):
        values, gradient = errors(generate(seed, slope=slope, shape=SHAPES[0]), seed)
        assert values.max() <= TOL
        assert gradient <= 100 * TOL

    check()


@examples(3)
@given(SEEDS, st.sampled_from(["normal", "student", "gumbel"]))
def test_row_order_labels_and_centring_do_not_matter(seed, effect):
    case = generate(seed, effect=effect, slope=False, shape=SHAPES[0])
    values = np.asarray(case.bind().marginal(case.params))
    shuffled, old_label = case.shuffled(np.random.default_rng(seed))
    assert_close(shuffled.bind().marginal(case.params), values[old_label], 2 * TOL)
    recentred = replace(case, centred=not case.centred)
    assert_close(recentred.bind().marginal(case.params), values, 2 * TOL)


@pytest.mark.parametrize("coupling", COUPLINGS)
@examples(2)
@given(seed=SEEDS)
def test_coupled_model_never_binds(coupling, seed):
    with pytest.raises(remarg.StructureError):
        replace(generate(seed), coupling=coupling).bind()

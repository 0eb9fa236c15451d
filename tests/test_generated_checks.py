"""A few models of each generated check. `long_run.py` runs hundreds."""

import generated_chains
import generated_crossed
import generated_density
import generated_fits
import generated_forms
import generated_results
import pytest


def assert_agreement(check, seed):
    case, gaps = check.differences(seed)
    assert {name: gap for name, gap in gaps.items() if not gap <= 1} == {}, case


@pytest.mark.parametrize("seed", [*range(10), 1385])  # the last has sites "b" and "given b"
def test_the_density_is_numpyros(seed):
    assert_agreement(generated_density, seed)


@pytest.mark.parametrize("seed", range(2))
def test_results_are_those_of_forward_simulation(seed):
    assert_agreement(generated_results, seed)


@pytest.mark.parametrize("seed", range(2))
def test_two_forms_of_one_analysis_agree(seed):
    assert_agreement(generated_forms, seed)


@pytest.mark.parametrize("seed", range(3))
def test_a_fit_is_at_the_highest_maximum(seed):
    assert_agreement(generated_fits, seed)


def test_a_chain_is_the_sum_over_its_paths():
    assert_agreement(generated_chains, 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 12, 22])  # 40 items of four rows each, on one compilation
def test_a_crossed_design_is_within_its_stated_error(seed):
    assert_agreement(generated_crossed, seed)

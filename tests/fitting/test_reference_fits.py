"""Default settings against values computed without remarg or numpyro (see data/README.md)."""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference_models as models
import remarg_models
from numpy.testing import assert_allclose
from numpyro import handlers
from reference_models import REFERENCE
from remarg_models import (
    abortion,
    environment,
    frailty,
    free_throws,
    grouseticks,
    insomnia,
    insomnia_transitional,
    item_response,
    latent_class,
    occupancy,
    pbc,
    salamander,
    ulcer,
)
from scipy import special, stats

import remarg


@dataclass(frozen=True)
class Case:
    """How the sites of a model correspond to the names in the reference."""

    likelihood: Callable
    # The effect sites, in the reference's order, and the SDs that scale a non-centred one.
    effects: tuple = ("u",)
    scales: tuple = ()
    # Sites whose elements the reference numbers: "beta" for beta0, beta1 and so on.
    vectors: tuple = ()
    # From the reported sites to the latent ones, where they differ.
    latent: Callable = dict
    # The position of each subject id that is not simply a count from 1.
    positions: dict = field(default_factory=dict)
    laplace: bool = False
    gauss_hermite: tuple = ()

    def sites(self, names):
        """Map each reported site to the reference's names for its elements."""
        groups = {}
        for name in names:
            vector = (site for site in self.vectors if re.fullmatch(rf"{site}_?\d+", name))
            groups.setdefault(next(vector, name), []).append(name)
        return groups

    def params(self, values):
        reported = {
            site: jnp.array([values[name] for name in names])
            if site in self.vectors
            else values[site]
            for site, names in self.sites(values).items()
        }
        return self.latent(reported)

    def position(self, subject):
        return self.positions[subject] if self.positions else int(subject) - 1


def cholesky_from_rho(params):
    rho = params.pop("rho")
    return params | {"corr": jnp.array([[1, 0], [rho, jnp.sqrt(1 - rho**2)]])}


def gain_from_p(params):
    weak, strong = params.pop("p").reshape(2, -1)
    return params | {"weak": weak, "gain": (strong - weak) / (1 - weak)}


def complete_simplex(params):
    return params | {"pi": jnp.append(params["pi"], 1 - params["pi"].sum())}


def pattern_positions(counts):
    """Number the people of a table from 1, pattern by pattern."""
    patterns = np.repeat(np.arange(len(counts)), counts)
    return {str(person): pattern for person, pattern in enumerate(patterns, start=1)}


def sorted_positions(table, column):
    return {str(id_): i for i, id_ in enumerate(np.unique(models.read(table)[column]))}


CASES = {
    "environment_glmm": Case(
        environment.likelihood,
        positions=pattern_positions(environment.COUNTS),
        laplace=True,
        gauss_hermite=(5, 21),
    ),
    "free_throws_20": Case(
        free_throws.likelihood, positions={name: i for i, name in enumerate(free_throws.SHOTS)}
    ),
    "abortion_glmm": Case(
        abortion.likelihood, positions=pattern_positions(abortion.COUNTS), gauss_hermite=(21,)
    ),
    "insomnia_glmm": Case(
        insomnia.likelihood, vectors=("alpha",), positions=pattern_positions(insomnia.COUNTS)
    ),
    "insomnia_transitional": Case(insomnia_transitional.likelihood, vectors=("alpha",)),
    "ulcer_intercept": Case(models.ulcer_intercept),
    "ulcer_independent": Case(models.ulcer_independent, ("z",), scales=("sigma_u", "sigma_v")),
    "ulcer_bivariate": Case(ulcer.likelihood, ("b",), latent=cholesky_from_rho, laplace=True),
    "cbpp": Case(models.cbpp, ("z",), scales=("sigma",), vectors=("beta",), laplace=True),
    "toenail": Case(
        models.toenail,
        vectors=("beta",),
        positions=sorted_positions("toenail", "patient"),
        gauss_hermite=(15,),
    ),
    "epil_intercept": Case(models.epil_intercept, vectors=("beta",)),
    "epil_slope": Case(models.epil_slope, ("b",), vectors=("beta",)),
    "sleepstudy": Case(
        models.sleepstudy, ("u", "v"), positions=sorted_positions("sleepstudy", "subject")
    ),
    "theoph": Case(models.theoph, ("u", "v")),
    "lsat_2pl": Case(item_response.likelihood, vectors=("d", "a")),
    "lsat_latent_class": Case(latent_class.likelihood, ("c",), vectors=("p",), latent=gain_from_p),
    "betablocker_3_points": Case(
        models.betablocker, ("level",), vectors=("m", "pi"), latent=complete_simplex
    ),
    "pbc_joint": Case(pbc.likelihood, ("b",), latent=cholesky_from_rho),
    "kidney_gamma_frailty": Case(frailty.likelihood, ("z",), laplace=True),
    "pastes": Case(models.pastes),
    "grouseticks_nested": Case(grouseticks.likelihood),
    "grouseticks_laplace": Case(lambda: grouseticks.likelihood(rule=remarg.Laplace())),
    "penicillin": Case(models.penicillin),
    "salamander_laplace": Case(salamander.likelihood),
}


def assert_within(actual, expected, tolerance, what):
    """Check an absolute tolerance, which may differ from element to element."""
    error = np.abs(np.asarray(actual) - np.asarray(expected))
    assert np.all(error <= tolerance), f"{what}: got {actual}, expected {expected}"


def check_probe(lik, case, probe):
    def total(values):
        return lik.total(case.params({name: values[name] for name in probe["params"]}))

    value, gradient = jax.value_and_grad(total)(probe["params"])
    assert_within(value, probe["loglik"], 1e-3, "log likelihood at the probe")
    norm = np.linalg.norm(list(probe["gradient"].values()))
    for name, expected in probe["gradient"].items():
        assert_within(gradient[name], expected, 1e-4 * norm, f"gradient in {name}")


def expected_effects(reference, subject):
    """Return the reference's summaries of one subject's effects, on the scale of the sites."""
    if "posterior_gamma" in reference:
        law = reference["posterior_gamma"][subject]
        mean, sd = law["shape"] / law["rate"], np.sqrt(law["shape"]) / law["rate"]
        return {"mode": np.exp(reference["subjects"][subject]["mode"]), "mean": mean, "sd": sd}
    return {key: value for key, value in reference["subjects"][subject].items() if key != "loglik"}


def check_subjects(lik, case, reference):
    params = case.params(reference["estimates"])
    marginal, effects = lik.marginal(params), lik.effects(params)
    scale = np.array([params[name] for name in case.scales] or 1.0)
    for subject, values in reference["subjects"].items():
        i = case.position(subject)
        assert_within(marginal[i], values["loglik"], 2e-6, f"log likelihood of {subject}")
        expected = expected_effects(reference, subject)
        tolerance = 1e-4 * np.array(expected.get("sd", 0.01))
        for summary, value in expected.items():
            attribute = "probs" if summary == "class_probabilities" else summary
            actual = np.hstack([getattr(effects[site], attribute)[i] for site in case.effects])
            assert_within(scale * actual, value, tolerance, f"{summary} of {subject}")


def check_leading_effects(lik, case, reference):
    """The reference lists the first three elements of each of two factors."""
    effects = lik.effects(case.params(reference["estimates"]))
    for site, elements in reference.get("effects", {}).items():
        for summary in ("mean", "sd"):
            expected = [element[summary] for element in elements.values()]
            assert_within(
                getattr(effects[site], summary)[:3], expected, 1e-6, f"{summary} of {site}"
            )
    for site, modes in zip("uv", reference.get("modes_of_first_three", {}).values(), strict=False):
        assert_within(effects[site].mode[:3], modes, 1e-5, f"mode of {site}")


def check_fixed_rules(case, reference):
    params = case.params(reference["estimates"])
    if case.laplace:
        total = case.likelihood(rule=remarg.Laplace()).total(params)
        assert_within(total, reference["laplace_loglik"], 1e-5, "Laplace")
    for n in case.gauss_hermite:
        error = case.likelihood(rule=remarg.GaussHermite(n)).total(params) - reference["loglik"]
        assert float(f"{float(error):.2g}") == reference["gauss_hermite_error"][str(n)]


def check_fit(fit, case, reference):
    assert fit.converged
    assert_within(fit.log_likelihood, reference["loglik"], 1e-3, "maximum log likelihood")
    for site, names in case.sites(reference["estimates"]).items():
        for i, name in enumerate(names):
            estimate, se = reference["estimates"][name], reference["se"][name]
            assert_within(np.ravel(fit.params[site])[i], estimate, 0.01 * se, name)
            assert_within(np.ravel(fit.se[site])[i], se, 0.01 * se, f"SE of {name}")


@pytest.mark.parametrize("name", REFERENCE["cases"])
def test_reference(name):
    case, reference = CASES[name], REFERENCE["cases"][name]
    lik = case.likelihood()
    check_probe(lik, case, reference["probe"])
    if "subjects" in reference:
        check_subjects(lik, case, reference)
    if "effects" in reference or "modes_of_first_three" in reference:
        check_leading_effects(lik, case, reference)
    check_fixed_rules(case, reference)
    check_fit(remarg.fit_ml(lik), case, reference)


def test_occupancy_matches_its_closed_form():
    data, truth = occupancy.data(), occupancy.TRUTH
    psi = special.expit(truth["beta0"] + truth["beta1"] * data["forest"])
    detection = special.expit(truth["alpha0"] + truth["alpha1"] * data["wind"])
    present = psi * stats.bernoulli.pmf(data["y"], detection).prod(axis=1)
    absent = (1 - psi) * ~data["y"].any(axis=1)

    lik = occupancy.likelihood()
    assert_allclose(lik.marginal(truth), np.log(present + absent), atol=1e-10)
    assert_allclose(lik.effects(truth)["z"].probs[:, 1], present / (present + absent), atol=1e-10)
    fit = remarg.fit_ml(lik)
    for name, value in truth.items():
        assert_within(fit.params[name], value, 3 * fit.se[name], name)


GALLERY = [m.name for m in pkgutil.iter_modules(remarg_models.__path__) if m.name[0] != "_"]


@pytest.mark.parametrize("name", GALLERY)
def test_gallery_model_simulates_its_outcomes(name):
    module = importlib.import_module(f"remarg_models.{name}")
    data, parameters = module.data(), inspect.signature(module.model).parameters
    outcomes = {key: data.pop(key) for key in parameters if parameters[key].default is None}
    assert outcomes

    def simulate():
        trace = handlers.trace(handlers.seed(module.model, 0)).get_trace(**data)
        return {key: trace[key]["value"] for key in outcomes}

    for key, simulated in jax.eval_shape(simulate).items():
        assert simulated.shape == outcomes[key].shape

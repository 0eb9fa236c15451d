"""Several devices, and two real processes on loopback, against one."""

import ipaddress
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import arviz as az
import clinics
import numpy as np
import pytest
from numpy.testing import assert_allclose

pytestmark = pytest.mark.slow
HUNG = 900  # seconds


@pytest.fixture
def address():
    # JAX's collectives use whichever address the host's name has, and take no argument for it.
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        pytest.skip("this host's name is not a loopback address")
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def run(task, address, ranks):
    commands = [[sys.executable, clinics.__file__, task, address, str(rank)] for rank in ranks]
    once = partial(subprocess.run, stdout=subprocess.PIPE, text=True, timeout=HUNG)
    with ThreadPoolExecutor() as pool:
        return [(done.stdout, done.returncode) for done in pool.map(once, commands)]


def parsed(output, code):
    assert code == 0
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def alone():
    return clinics.results(clinics.pooled(), sampled=True)


def assert_same_fit(found, alone):
    for name in ("estimates", "errors", "criteria"):
        assert_allclose(found[name], alone[name], rtol=0, atol=1e-8)


def test_two_processes_agree_with_one(address, alone):
    first, second = (parsed(*result) for result in run("fit", address, [0, 1]))
    assert_same_fit(first, alone)
    assert_allclose(first.pop("marginal") + second.pop("marginal"), alone["marginal"], atol=1e-6)
    assert first == second
    for ours, theirs in zip(*(np.moveaxis(r["draws"], 2, 0) for r in (first, alone)), strict=True):
        for summary in ("mean", "sd"):
            error = np.hypot(*(az.mcse(draws, method=summary) for draws in (ours, theirs)))
            measure = np.mean if summary == "mean" else np.std
            assert abs(measure(ours) - measure(theirs)) < 4 * error


def test_two_devices_agree_with_one(alone):
    assert_same_fit(parsed(*run("devices", "", [0])[0]), alone)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_process_ends_with_an_error_when_the_other_dies(address, lost):
    results = run(f"lose {lost}", address, [0, 1])
    assert results.pop(lost)[1] == 9
    ((output, code),) = results
    assert code != 0
    assert "estimates" not in output


def test_the_example_prints_one_fit_from_each_process(address):
    script = Path(__file__).parents[2] / "examples" / "two_processes.py"
    output = subprocess.check_output([sys.executable, script], text=True, timeout=HUNG)
    first, second = [line.split() for line in output.splitlines() if line.startswith("sigma")]
    assert first == second
    assert abs(float(first[1]) - 1.2) < 3 * float(first[2])

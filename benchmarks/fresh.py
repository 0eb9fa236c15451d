"""Timings in fresh processes."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import jax
import pandas as pd


def timed(function, *args, **kwargs):
    """Return the seconds that a call takes, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args, **kwargs))
    return time.perf_counter() - start, result


def _with_memory(function, *args):
    jax.config.update("jax_enable_compilation_cache", False)
    result = function(*args)
    peaks = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return {"GB": max(peak.ru_maxrss for peak in peaks) / 2**20} | result


@dataclass(frozen=True)
class Runner:
    repeats: int
    long: float
    only: str
    with_r: bool

    def chosen(self, cases):
        return [(name, case) for name, case in cases.items() if self.only in name]

    def once(self, function, *args):
        """Call a function that returns a dict of numbers, and add its process's peak memory."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_with_memory, function, *args).result()

    def runs(self, run):
        """Call `run` with each repeat's number, unless the first takes long, and give a table."""
        runs = [run(0)]
        while len(runs) < self.repeats and runs[0].get("s", 0) < self.long:
            runs.append(run(len(runs)))
        return pd.DataFrame(runs)

    def median(self, function, *args):
        return self.runs(lambda _: self.once(function, *args)).median().to_dict()

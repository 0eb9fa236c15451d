"""Work that is spread over threads, and sums over the processes of a distributed run.

`in_background` and `in_threads` take functions and run them on thread pools that are shared.
`add_up` and `exchange` take one process's value, and must be called by every process together.
`COMPILER_OPTIONS` and `garbage_collector_paused` are the process's settings for a compilation.
"""

import gc
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import jax
import numpy as np
from jax.experimental import multihost_utils

COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}  # a fifth faster where the CPU has it


@cache
def _pool(purpose: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix=f"remarg {purpose}")


def in_background[T](function: Callable[..., T], *args: object) -> Future[T]:
    """Start a compilation. The function must not wait for another job of this pool."""
    return _pool("compiling").submit(function, *args)


def in_threads[T](function: Callable[..., T], items: Iterable[object]) -> list[T]:
    """Map a function that spends its time in compiled code, which releases the GIL."""
    items = list(items)
    # A worker that waited for its own pool could wait for ever.
    if len(items) < 2 or threading.current_thread().name.startswith("remarg"):
        return list(map(function, items))
    return list(_pool("running").map(function, items))


@contextmanager
def garbage_collector_paused() -> Iterator[None]:
    """Pause the cycle collector. Tracing makes many lasting objects, which set off full passes."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def add_up(values: np.ndarray) -> np.ndarray:
    """Sum an array over all processes, in one order, so that each gets the very same result."""
    return np.asarray(multihost_utils.process_allgather(values)).sum(axis=0)


def exchange[T](value: T) -> list[T]:
    """Return every process's value, in the order of the processes."""
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    sizes = multihost_utils.process_allgather(np.array(len(data)))
    rows = multihost_utils.process_allgather(np.pad(data, (0, int(sizes.max()) - len(data))))
    return [pickle.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]


def is_distributed() -> bool:
    return jax.process_count() > 1

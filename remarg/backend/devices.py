"""Which device does a piece of work, where JAX has an accelerator as well as the CPU.

The functions take the arrays that the work reads. Little data stay on the CPU, since each step on
an accelerator costs as much as a few thousand rows, and takes longer to compile.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import numpy as np

_LEAST_ELEMENTS = 1_000_000  # in all the arrays; about 100,000 rows


def is_accelerator(device: jax.Device) -> bool:
    return device.platform != "cpu"


def devices_for(tree: object) -> list[jax.Device]:
    """Return this process's devices of the kind that suits some arrays."""
    devices = jax.local_devices()
    # A user who names JAX's platforms may have left out the CPU.
    has_choice = is_accelerator(devices[0]) and "cpu" in (jax.config.jax_platforms or "cpu")
    if has_choice and sum(map(np.size, jax.tree.leaves(tree))) < _LEAST_ELEMENTS:
        return jax.local_devices(backend="cpu")
    return devices


def placed[T](function: Callable[..., T]) -> Callable[..., T]:
    """Make a function run on the device that suits its arguments."""

    @wraps(function)
    def run(*args: object, **kwargs: object) -> T:
        with jax.default_device(devices_for(args)[0]):
            return function(*args, **kwargs)

    return run


@placed
def on_device(tree: Any) -> Any:
    """Move a pytree's numpy arrays to the device that suits them, even inside another's trace."""
    with jax.core.eval_context():
        return jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, tree)

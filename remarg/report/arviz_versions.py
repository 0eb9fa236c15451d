"""What differs between arviz 0.23 and arviz 1: the container that holds datasets by group."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any


def container(groups: Mapping[str, Any]) -> Any:
    """Return datasets by group as the installed arviz's own container."""
    if version("arviz").startswith("0."):
        import arviz

        return arviz.InferenceData(**groups)
    import xarray

    return xarray.DataTree.from_dict(dict(groups))

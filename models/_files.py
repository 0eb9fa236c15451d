"""The data files that ship with the gallery."""

from pathlib import Path

import pandas as pd


def read_table(name: str) -> pd.DataFrame:
    """Read one of the tables described in ``data/README.md``."""
    return pd.read_csv(Path(__file__).parent / "data" / f"{name}.csv")

"""Print the tables of the manual's page on speed."""

import argparse

import pandas as pd
from tqdm import tqdm

from benchmarks import chains, fits, fresh, many_parameters, sampling, subjects, width

TABLES = {
    "large": fits.large,
    "small": fits.small,
    "many": many_parameters.table,
    "gradient": fits.gradient,
    "growth": fits.growth,
    "subjects": subjects.table,
    "nuts": sampling.table,
    "harder": sampling.harder,
    "width": width.table,
    "enumeration": width.enumeration,
    "chains": chains.gradients,
    "chain-fits": chains.fits,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--repeats", type=int, default=3, help="fresh processes per timing")
    parser.add_argument("--long", type=float, default=60, help="seconds; longer runs are made once")
    parser.add_argument("--only", default="", help="run only the rows whose name holds this text")
    parser.add_argument("--without-r", action="store_true", help="leave out the R packages")
    options = parser.parse_args()
    runner = fresh.Runner(options.repeats, options.long, options.only, not options.without_r)
    for name in options.tables:
        rows = dict(tqdm(TABLES[name](runner), name, unit=" rows", leave=False))
        table = pd.DataFrame.from_dict(rows, orient="index")
        print(f"\n{name}\n{table.to_string(float_format='{:.3g}'.format, na_rep='')}", flush=True)

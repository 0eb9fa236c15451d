"""Run one of the generated checks on many models, and count what differs in silence."""

import argparse
import sys
from collections import Counter

import generated_chains
import generated_crossed
import generated_density
import generated_fits
import generated_forms
import generated_results
import jax

import remarg

CHECKS = {
    "density": generated_density,
    "results": generated_results,
    "forms": generated_forms,
    "fits": generated_fits,
    "chains": generated_chains,
    "crossed": generated_crossed,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("--models", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="the first model's seed")
    options, tally = parser.parse_args(), Counter()
    for seed in range(options.seed, options.seed + options.models):
        try:
            case, gaps = CHECKS[options.check].differences(seed)
        except remarg.RemargError as error:
            tally["refused"] += 1
            print(f"seed {seed}: refused: {error}", flush=True)
            continue
        wrong = {name: float(gap) for name, gap in gaps.items() if not gap <= 1}
        tally["wrong" if wrong else "agreed"] += 1
        if wrong:
            print(f"seed {seed}: WRONG {case}\n  times the allowance: {wrong}", flush=True)
        if seed % 125 == 124:
            jax.clear_caches()  # hundreds of compiled models would exhaust the memory
    print(", ".join(f"{name}: {tally[name]}" for name in ("agreed", "refused", "wrong")))
    return int(tally["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())

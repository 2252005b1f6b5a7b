"""Runs the named benchmarks, or all, and prints one table. Exits 1 if a target is missed."""

import importlib
import math
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cluster"))

BENCHMARKS = ["comparison", "training", "recovery", "python", "restarts", "protection"]
BENCHMARKS += ["keras_and_jax", "large_state", "redundancy", "coordinator", "soak", "campaign"]
GROUPS = {"scale": ["coordinator", "soak"]}


def describe(row):
    bounds = [("at least", row.least), ("at most", row.most)]
    target = " ".join(f"{word} {bound:g}" for word, bound in bounds if math.isfinite(bound))
    verdict = "" if not target else "met" if row.met else "MISSED"
    return f"{row.what:<58} {row.value:>8.3g}  {target:<14} {verdict:<6}  {row.detail}"


def main():
    names = [name for word in sys.argv[1:] or BENCHMARKS for name in GROUPS.get(word, [word])]
    if not set(names) <= set(BENCHMARKS):
        sys.exit(f"the benchmarks are: {' '.join(BENCHMARKS)}; scale is coordinator and soak")
    met = True
    for name in names:
        for row in importlib.import_module(name).run():
            print(describe(row), flush=True)
            met = met and row.met
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()

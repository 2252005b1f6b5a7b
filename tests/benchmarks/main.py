"""Runs the named benchmarks, or all, and prints one table. Exits 1 if a target is missed."""

import importlib
import math
import sys

BENCHMARKS = ["training", "recovery", "python"]


def describe(row):
    bounds = [("at least", row.least), ("at most", row.most)]
    target = " ".join(f"{word} {bound:g}" for word, bound in bounds if math.isfinite(bound))
    verdict = "" if not target else "met" if row.met else "MISSED"
    return f"{row.what:<58} {row.value:>8.3g}  {target:<14} {verdict:<6}  {row.detail}"


def main():
    names = sys.argv[1:] or BENCHMARKS
    if not set(names) <= set(BENCHMARKS):
        sys.exit(f"the benchmarks are: {' '.join(BENCHMARKS)}")
    met = True
    for name in names:
        for row in importlib.import_module(name).run():
            print(describe(row), flush=True)
            met = met and row.met
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()

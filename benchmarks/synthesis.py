"""Synthesised costs against published ones, for a folder of designs with costs in their comments.

python benchmarks/synthesis.py FOLDER [LIBERTY ...]
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import approx_linear as al

PUBLISHED = {"area": "area_um2", "energy": "power_mw", "delay": "delay_ns"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched for EvoApproxLib's 8 x 8 files")
    parser.add_argument("liberty", nargs="*", help="libraries to try after the generic one")
    arguments = parser.parse_args()
    found = sorted(arguments.folder.rglob("mul8[su]_*.v"))
    designs = list(map(load, {f.name: f for f in found if "_pdk" not in f.name}.values()))
    print(f"{len(designs)} circuits. Pearson's correlation with the published figures:\n")
    print("| Cells | Area | Energy, with power | Delay | Seconds a circuit, mean | Most |")
    print("| --- | --- | --- | --- | --- | --- |")
    for liberty in [None, *arguments.liberty]:
        costs, seconds = zip(*(timed(m, liberty) for m in designs), strict=True)
        figures = [
            np.corrcoef([getattr(c, ours) for c in costs], [getattr(m, theirs) for m in designs])
            for ours, theirs in PUBLISHED.items()
        ]
        row = [f"{figure[0, 1]:.3f}" for figure in figures]
        row += [f"{np.mean(seconds):.2f}", f"{max(seconds):.2f}"]
        print(f"| {Path(liberty).stem if liberty else 'Generic'} | {' | '.join(row)} |")


def load(file):
    return al.load(file, signed=file.name.startswith("mul8s"))


def timed(m, liberty):
    """`synthesize` itself checks the netlist against the circuit."""
    start = time.perf_counter()
    return al.synthesize(m, liberty), time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["APPROX_LINEAR_CACHE"]:
        main()

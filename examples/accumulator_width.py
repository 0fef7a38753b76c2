"""Plots a Fashion-MNIST CNN's accuracy against the width of its accumulators.

python examples/accumulator_width.py --bits 14 15 16 17 18 --out accumulator_width.png
"""

import argparse
import copy
from pathlib import Path

import fashion
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import approx_linear as al

FAMILIES = {"saturate": "tab:blue", "wrap": "tab:orange"}

Scores = dict[str, list[tuple[float, float]]]
"""For each family and width, the accuracy before and after retraining."""


def plot(widths: list[int], scores: Scores, exact: float, path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    ax = figure.subplots()
    ax.axhline(exact, color="grey", linewidth=1, label="exact sum")
    for family, color in FAMILIES.items():
        before, after = zip(*scores[family], strict=True)
        ax.plot(widths, before, "o--", color=color, markerfacecolor="white", label=family)
        ax.plot(widths, after, "o-", color=color, label=f"{family}, retrained")
    ax.set(xlabel="Accumulator width (bits)", ylabel="Test accuracy", xticks=widths, ylim=(0, 1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=fashion.DEBIAN_FOLDER, help="the idx files")
    parser.add_argument("--multiplier", type=al.multiplier, default="exact_int8")
    parser.add_argument("--bits", type=int, nargs="+", default=[14, 15, 16, 17, 18])
    parser.add_argument("--epochs", type=float, default=0.1, help="of each retraining")
    parser.add_argument("--images", type=int, default=10_000, help="of the test set")
    parser.add_argument("--out", type=Path, default=Path("accumulator_width.png"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    train, (images, labels) = (fashion.load(s, args.data, args.device) for s in ("train", "test"))
    test, batches = (images[: args.images], labels[: args.images]), train[0][:512].split(256)
    model = al.convert(fashion.trained_cnn(args.data, args.device), args.multiplier)
    al.calibrate(model, batches, progress=False)
    exact = fashion.accuracy(model, test)
    print(f"Exact sums give {exact:.2%}, and need these bits:")
    print(al.workload(model, batches, progress=False).sum_bits)

    widths = sorted(args.bits)
    scores: Scores = {family: [] for family in FAMILIES}
    print(f"\n{'Accumulator':<20}{'Before':>8}{'Retrained':>11}")
    for family, found in scores.items():
        for bits in widths:
            accumulator = f"{family}:bits={bits}"
            narrow = al.convert(copy.deepcopy(model), args.multiplier, accumulator=accumulator)
            before = fashion.accuracy(narrow, test)
            fashion.train(narrow, train, args.epochs, rate=1e-3)
            found.append((before, fashion.accuracy(narrow, test)))
            print(f"{accumulator:<20}{before:8.2%}{found[-1][1]:11.2%}", flush=True)
    plot(widths, scores, exact, args.out)
    print(f"\nThe plot is in {args.out}")


if __name__ == "__main__":
    main()

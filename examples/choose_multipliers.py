"""From a folder of multipliers to a report: which one goes in which layer of a Fashion-MNIST CNN.

python examples/choose_multipliers.py circuits --out report
"""

import argparse
import re
from functools import partial
from pathlib import Path

import fashion
import torch

import approx_linear as al

OWN = f"{Path(__file__).parent / 'designs'}:N=5..6,DROP=3..4"
BUILT_INS = "builtins:bits=5..6,signed=false"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("multipliers", nargs="*", help="folders of designs to compare with")
    parser.add_argument("--own", default=OWN, help="designs with ranges of their parameters")
    parser.add_argument("--highlight", default="rounded_rows", help="a name, or a glob")
    parser.add_argument("--built-ins", default=BUILT_INS)
    parser.add_argument("--liberty", help="a cell library, in place of the generic cells")
    parser.add_argument("--out", type=Path, default="report", help="the folder to write")
    parser.add_argument("--data", type=Path, default=fashion.DEBIAN_FOLDER, help="the idx files")
    parser.add_argument("--calibration-images", type=int, default=2048)
    parser.add_argument("--images", type=int, default=3000, help="for the search")
    parser.add_argument("--confirm-images", type=int, default=10_000)
    parser.add_argument("--max-drop", type=float, default=0.01, help="0.01 is one point")
    parser.add_argument("--budget", type=int, default=300, help="of evaluations")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)

    # Three separate parts of the training split. The test split only judges the result.
    sizes = [args.calibration_images, args.images, args.confirm_images]
    images, labels = (each[: sum(sizes)] for each in fashion.load("train", args.data, args.device))
    calibration, searched, confirming = zip(images.split(sizes), labels.split(sizes), strict=True)

    model = al.convert(fashion.trained_cnn(args.data, args.device), "exact_int8")
    al.calibrate(model, calibration[0].split(256))

    result = al.search(
        model,
        [*args.multipliers, args.own, args.built_ins],
        partial(fashion.accuracy, data=searched),
        confirm=partial(fashion.accuracy, data=confirming),
        example=images[:1],
        synthesize=args.liberty or True,
        workload=[calibration[0][:256]],
        max_drop=args.max_drop,
        budget=args.budget,
    )
    print(result)

    shown = {"metric": "Accuracy", "highlight": args.highlight}
    result.to_html(args.out / "report.html", title="Fashion-MNIST CNN", **shown)
    result.plot(**shown).savefig(args.out / "front.png", dpi=150)
    result.sweep.plot(axis="area", **shown).savefig(args.out / "area.pdf")
    result.sweep.to_latex(args.out / "table.tex", metric="Accuracy")
    result.to_csv(args.out / "search.csv")
    result.sweep.to_csv(args.out / "sweep.csv")
    result.sensitivity.to_csv(args.out / "sensitivity.csv")
    if result.best is None:
        raise SystemExit(f"Nothing keeps within the drop; see {args.out / 'report.html'}")
    result.best.assignment.save(args.out / "assignment.json")
    result.to_verilog(args.out / "rtl")

    test = fashion.load("test", args.data, args.device)

    def judge(label: str, multipliers: object, energy: float | None = None) -> None:
        accuracy = fashion.accuracy(al.convert(model, multipliers), test)
        print(f"{label:<44}{accuracy:8.2%}{'' if energy is None else f'{energy:8.3f}'}")

    print(f"\n{f'On the {len(test[0]):,} test images':<44}Accuracy  Energy")
    within = [r for r in result.sweep.rows if r.energy is not None and r.drop <= args.max_drop]
    thriftiest = {}  # Of the circuits that share a name's start, such as mul or exact.
    for row in sorted(within, key=lambda row: row.energy):
        thriftiest.setdefault(re.match("[A-Za-z]*", row.name)[0], row)
    for row in thriftiest.values():
        judge(row.name, row.multiplier, row.energy)
    judge("the best assignment", args.out / "assignment.json", result.best.energy)
    judge("float", None)
    print(f"\nThe report is {args.out / 'report.html'}")


if __name__ == "__main__":
    main()

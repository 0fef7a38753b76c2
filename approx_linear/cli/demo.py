"""`approx-linear demo`: what a multiplier costs a network, and what retraining wins back."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from approx_linear.arithmetic import Arithmetic, resolve
from approx_linear.cli import arguments
from approx_linear.cli.output import Result
from approx_linear.multipliers import Multiplier
from approx_linear.nn import ApproxLinear
from approx_linear.report.text import table
from approx_linear.study.candidates import Candidate
from approx_linear.study.energy import circuit_of

SUMMARY = "Classify handwritten digits under several multipliers, before and after retraining."
EXAMPLE = "-m drum:k=3 -m mitchell:bits=6 --epochs 20"

MULTIPLIERS = [
    "exact_int8",
    "mitchell",
    "drum:k=3",
    "perforated:rows=5",
    "truncated:columns=9",
    "broken_array:rows=4,columns=10",
]
FLOAT_EPOCHS = 30
BATCH = 64


class Digits(NamedTuple):
    images: Tensor
    labels: Tensor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m",
        "--multiplier",
        action="append",
        metavar="NAME",
        help="a multiplier or an arithmetic to try in place of the default ones; may be repeated",
    )
    parser.add_argument(
        "--epochs", type=arguments.count, default=10, help="epochs of retraining (default: 10)"
    )
    parser.add_argument("--device", type=arguments.device, default="cpu", help="default: cpu")
    parser.add_argument("--seed", type=arguments.count, default=0, help="default: 0")


def run(args: argparse.Namespace) -> Result:
    values = [resolve(name) for name in args.multiplier or MULTIPLIERS]
    training, test = _load_digits(args.device)
    torch.manual_seed(args.seed)
    model = _network(nn.Linear).to(args.device)
    _train(model, training, FLOAT_EPOCHS, args.seed)
    float_accuracy = _accuracy(model, test)

    def measure(value: Arithmetic | Multiplier) -> dict[str, Any]:
        approximate = _network(partial(ApproxLinear, multiplier=value)).to(args.device)
        approximate.load_state_dict(model.state_dict())
        before = _accuracy(approximate, test)
        _train(approximate, training, args.epochs, args.seed)
        return {
            "multiplier": Candidate.of(value).name,
            "mae": circuit_of(value).metrics().mae,
            "before": before,
            "retrained": _accuracy(approximate, test),
        }

    rows = [measure(value) for value in values]
    lines = [("Multiplier", "MAE", "Accuracy", "Retrained")]
    lines += [
        (row["multiplier"], f"{row['mae']:.1f}", f"{row['before']:.1%}", f"{row['retrained']:.1%}")
        for row in rows
    ]
    text = (
        f"Trained on {len(training.labels)} handwritten digits, tested on {len(test.labels)} "
        f"others. In float32 the accuracy is {float_accuracy:.1%}.\n\n{table(lines)}"
    )
    return Result({"float_accuracy": float_accuracy, "rows": rows}, text)


def _load_digits(device: torch.device) -> tuple[Digits, Digits]:
    """Three quarters of the images for training, and the rest for testing."""
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise ImportError(
            "the demo reads its images from scikit-learn; run `pip install scikit-learn`"
        ) from error
    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels / pixels.max(), dtype=torch.float32, device=device)
    labels = torch.tensor(digits, dtype=torch.int64, device=device)
    held_out = torch.arange(len(labels), device=device) % 4 == 0
    return Digits(images[~held_out], labels[~held_out]), Digits(images[held_out], labels[held_out])


def _network(linear: Callable[[int, int], nn.Module]) -> nn.Module:
    return nn.Sequential(linear(64, 128), nn.ReLU(), linear(128, 64), nn.ReLU(), linear(64, 10))


def _train(model: nn.Module, data: Digits, epochs: int, seed: int) -> None:
    model.train()
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, T_max=max(epochs, 1))
    shuffle = torch.Generator().manual_seed(seed)
    for _ in range(epochs):
        for batch in torch.randperm(len(data.labels), generator=shuffle).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(data.images[batch]), data.labels[batch]).backward()
            optimiser.step()
        schedule.step()


def _accuracy(model: nn.Module, data: Digits) -> float:
    with torch.no_grad():
        return int((model.eval()(data.images).argmax(1) == data.labels).sum()) / len(data.labels)

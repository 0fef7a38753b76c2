"""The time that a search of a deep model spends outside `evaluate`."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import approx_linear as al

MULTIPLIERS = [*(f"drum:k={k}" for k in (3, 4, 5, 6)), *(f"truncated:columns={c}" for c in (4, 6))]


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 0.1 * self.linear(x).tanh()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=200)
    parser.add_argument("--budget", type=int, default=300)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = nn.Sequential(*(Residual(32) for _ in range(args.layers)))
    x = torch.randn(256, 32)
    expected, inside = model(x).detach(), []

    def evaluate(model: nn.Module) -> float:
        start = time.process_time()
        score = 1 - float((model(x) - expected).norm() / expected.norm())
        inside.append(time.process_time() - start)
        return score

    def search(budget: int, store: Path) -> al.Search:
        options = {"example": x, "max_drop": 0.03, "budget": budget, "progress": False}
        return al.search(model, MULTIPLIERS, evaluate, store=store, **options)

    with tempfile.TemporaryDirectory() as folder:
        search(len(MULTIPLIERS) + 2, Path(folder, "scores.jsonl"))  # Imports, and factors tables.
        inside.clear()
        start = time.process_time()
        found = search(args.budget, Path(folder, "scores.jsonl"))
        outside = time.process_time() - start - sum(inside)
    figures = f"{sum(inside):.1f} s in {len(inside)} calls of evaluate, {outside:.1f} s outside"

    assert found.best is not None
    with torch.no_grad():
        assert evaluate(al.convert(model, found.best.assignment)) == found.best.score
    print(f"CPU time: {figures}")
    print(f"{len(found.sensitivity.rows)} sensitivities; best energy {found.best.energy:.3f}")


if __name__ == "__main__":
    main()

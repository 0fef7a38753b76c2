"""Times a sweep of EvoApproxLib's 49 circuits over ResNet-18, after checking each of them.

    APPROX_LINEAR_REFERENCE=FOLDER python benchmarks/sweep.py
    python benchmarks/sweep.py --device cpu --images 16 --batch 8 --size 32

The target is for a Hopper GPU. The weights and images are random and stay on the device, and the
score is the cosine to the float model's logits. The time includes factoring the tables, the
baselines and the store. Without APPROX_LINEAR_REFERENCE, two multipliers stand in for the 49.
"""

import argparse
import pickle
import tempfile
import time
from functools import partial
from pathlib import Path

import circuits
import torch
import torchvision
from checks import check_layers
from report import Table, Target, print_machine, print_targets
from torch import Tensor, nn

import approx_linear as al

FULL_SIZE = (49, 10_000, 224)


def logits(model: nn.Module, batches: list[Tensor]) -> Tensor:
    return torch.cat([model(batch) for batch in batches])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--batch", type=int, default=500)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--channels-first", action="store_true")
    args = parser.parse_args()
    print_machine(args.device)

    multipliers = list(circuits.published().values())
    multipliers = multipliers or [circuits.four_terms(), circuits.full_rank()]
    layout = torch.contiguous_format if args.channels_first else torch.channels_last
    torch.manual_seed(0)
    with args.device:
        model = torchvision.models.resnet18().to(memory_format=layout)
        batches = [
            torch.randn(len(rows), 3, args.size, args.size).contiguous(memory_format=layout)
            for rows in torch.arange(args.images).split(args.batch)
        ]
    # Without statistics of their own, random weights let the activations vanish or explode.
    torch.optim.swa_utils.update_bn(batches[:1], model)
    expected = logits(model.eval(), batches)
    al.calibrate(al.convert(model, "exact_int8"), batches[:1], progress=False)

    # Copies are checked, so that the sweep still has every table to factor.
    for m in pickle.loads(pickle.dumps(multipliers)):
        check_layers(al.freeze(al.convert(model, m)), partial(model, batches[0]))
    seconds = []

    def agreement(model: nn.Module) -> float:
        start = time.perf_counter()
        score = torch.cosine_similarity(logits(model, batches), expected).mean().item()
        seconds.append(time.perf_counter() - start)
        return score

    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "scores.jsonl")
        run = partial(al.sweep, model, multipliers, agreement, store=store, data="random")
        start = time.perf_counter()
        result = run()
        total, evaluations = time.perf_counter() - start, list(seconds)
        start = time.perf_counter()
        again = run()
        resumed = time.perf_counter() - start
    # A study scores the float model again, and one stored assignment as a check.
    if again.rows != result.rows or len(seconds) != len(evaluations) + 2:
        raise SystemExit("the second sweep did not come from the store")
    if result.rows[-1].score != agreement(al.convert(model, multipliers[-1])):
        raise SystemExit(f"the sweep's score for {multipliers[-1].name} is wrong")

    table = Table("Equal products are evaluated once", "Multiplier", ["terms", "score", "s"])
    first_rows = {}
    for row in result.rows:
        first_rows.setdefault(row.multiplier, row)
    for row, each in zip(first_rows.values(), evaluations, strict=True):
        table.row(row.name, row.multiplier.terms, row.score, each)
    print(
        f"\n{total:.1f} s, of which {sum(evaluations):.1f} s in evaluate; {resumed:.1f} s resumed"
    )
    is_full = (len(multipliers), args.images, args.size) == FULL_SIZE and args.device.type == "cuda"
    case = "49 circuits, ResNet-18, 10,000 images of 224 x 224"
    print_targets([Target(case, total if is_full else None, "s", 90, at_most=True)])


if __name__ == "__main__":
    main()

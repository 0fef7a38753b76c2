"""Checks whole models, then times them beside the precision in which they are usually run.

    python benchmarks/models.py
    python benchmarks/models.py --sections resnet50 attention --profile
    python benchmarks/models.py --device cpu --toy

docs/performance.md describes the sections. The targets are for a Hopper GPU and 4 terms.
"""

import argparse

import circuits
import torch
from comparison import Bench
from language import attention, decoding, memory, prefill
from report import Table, print_machine, print_targets
from vision import difference, mobilenet, replayed, resnet50, small, training, vit

# Those that wait for the host come first: once the profiler has run, every launch is slower.
SECTIONS = {
    section.__name__: section
    for section in (
        *(small, training, decoding, replayed, difference),
        *(resnet50, mobilenet, vit, attention, prefill, memory),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--full-rank", action="store_true", help="in place of 4 terms")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the script")
    parser.add_argument("--profile", action="store_true", help="print our kernels by time")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; pass --device cpu")

    torch.manual_seed(0)
    device = torch.device(args.device)
    m = circuits.full_rank() if args.full_rank else circuits.four_terms()
    print_machine(device)
    table = Table(f"With {m.name}", "", ["ours", "baseline", "ratio"])
    bench = Bench(device, m, args.toy, args.profile, table)
    targets = [target for name in args.sections for target in SECTIONS[name](bench)]
    if args.device == "cuda" and not (args.toy or args.full_rank):
        print_targets(targets)


if __name__ == "__main__":
    main()

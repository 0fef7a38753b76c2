"""Times a training step of ResNet-34 with "difference" beside "ste".

    python benchmarks/gradients.py [--channels-last] [--profile]
    python benchmarks/gradients.py --device cpu --batch 2 --size 32

A convolution's gradients are first checked against those of the look-up kernel. The target is for a
Hopper GPU, on 128 images of 128 x 128.
"""

import argparse
from unittest.mock import patch

import circuits
import torch
import torchvision
from models import Bench, Settings, print_profile
from report import Target, print_machine, print_targets

import approx_linear as al
from approx_linear.functional.gradients import derivatives

GOAL = 2.5
TF32_TOLERANCE = 2e-3


def check(m: al.Multiplier, device: torch.device) -> None:
    x = torch.randn(4, 64, 8, 8, device=device, requires_grad=True)
    layer = al.ApproxConv2d(64, 64, 3, padding=1, multiplier=m, gradient="difference").to(device)
    out = layer(x)
    grad = torch.randn_like(out)
    found = torch.autograd.grad(out, (x, layer.weight), grad, retain_graph=True)
    with patch.object(derivatives, "low_rank", return_value=None):
        looked_up = torch.autograd.grad(out, (x, layer.weight), grad)
    for ours, expected in zip(found, looked_up, strict=True):
        error = TF32_TOLERANCE * float(expected.abs().max())
        torch.testing.assert_close(ours, expected, rtol=0, atol=error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--size", type=int, default=128, help="of the images")
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--profile", action="store_true", help="print the kernels by time")
    args = parser.parse_args()
    device, m = torch.device(args.device), circuits.four_terms()
    print_machine(device)
    torch.manual_seed(0)
    check(m, device)

    settings = Settings(device, args.batch, args.size, args.channels_last, args.profile)
    bench = Bench("ResNet-34 forward + backward", torchvision.models.resnet34, settings)
    base, times = bench.in_float(training=True), {}
    for gradient in ("ste", "difference"):
        al.convert(bench.model, m, gradient=gradient).train()
        bench.step()
        times[gradient], gib = bench.measure(bench.step)
        bench.table.row(gradient, times[gradient], base.ms, gib, base.gib)
        if args.profile:
            print_profile(bench.step, device)
    if (device.type, args.batch, args.size) == ("cuda", 128, 128):
        ratio = times["difference"] / times["ste"]
        print_targets([Target('"difference"', ratio, 'times "ste"', GOAL, at_most=True)])


if __name__ == "__main__":
    main()

"""Checks converted torchvision models against the reference, then times them beside float32.

    python benchmarks/models.py
    python benchmarks/models.py --sections resnet50 mobilenet --profile --channels-last
    python benchmarks/models.py --device cpu --batch 2 --size 32

The targets are for a Hopper GPU at batch 64 and 224 x 224. The weights are random. Without
APPROX_LINEAR_REFERENCE, a noisy table stands in for mul8u_12N4.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import circuits
import torch
import torchvision
from measure import milliseconds, with_peak_bytes
from report import Table, Target, print_machine, print_targets
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import approx_linear as al
from approx_linear.models.sites import products
from approx_linear.nn import ApproxModule
from approx_linear.nn.observers import Observation, observe

HEADINGS = ["ms", "float32 ms", "GiB", "float32 GiB"]
CHECKED_LAYERS, CHECKED_CHANNELS = 8, 4
PROFILED_KERNELS = 14
SMALL_CALLS = 200


@dataclass(frozen=True)
class Settings:
    device: torch.device
    batch: int
    size: int
    channels_last: bool
    profile: bool


class Figures(NamedTuple):
    ms: float
    gib: float


def check_product(name: str, layer: ApproxModule, seen: Observation) -> None:
    """Compares a few channels of the last image, or of the last matrix, with the reference."""
    x, w, bias, window, out = seen.x.values, seen.w.values, seen.bias, seen.window, seen.out
    m, ranges, n = layer.multiplier, layer.ranges, CHECKED_CHANNELS
    assert ranges is not None
    bias = None if bias is None else bias[:n]
    if window is not None:
        groups = 1 if window.groups == 1 else n
        x = x[-1:, : w.shape[1] * groups]
        geometry = (window.stride, window.padding_before, window.dilation)
        found = out[-1:, :n]
        expected = al.reference.conv2d(x, w[:n], bias, m, *geometry, groups, ranges[0])
    elif layer.activations == 2:
        found = out[-1, :, :n]
        expected = al.reference.linear(x[-1], w[-1, :n], None, m, ranges[0], ranges[1])
    else:
        found, expected = out[-1, ..., :n], al.reference.linear(x[-1], w[:n], bias, m, ranges[0])
    error = (found - expected).abs().max().item()
    if not error <= 1e-6 * expected.abs().max().item():
        raise SystemExit(f"{name or 'the layer'} is wrong by {error} for {m.name}")


def check(model: nn.Module, call: Callable[[], Tensor]) -> None:
    """Checks the first and last layers, and some between them, as `call` runs them."""
    layers = list(products(model).items())
    step = len(layers) // CHECKED_LAYERS + 1
    waiting = {layer: name for name, layer in [*layers[::step], *layers[1:7], layers[-1]]}

    @torch.no_grad()
    def compare(layer: ApproxModule, seen: Observation) -> None:
        check_product(waiting.pop(layer), layer, seen)

    with observe(list(waiting), compare):
        out = call()
    if waiting or not out.isfinite().all():
        raise SystemExit(f"the output is not finite, or these never ran: {list(waiting.values())}")


def print_profile(call: Callable[[], object], device: torch.device) -> None:
    """The kernels that take the most time; on the CPU, the operators."""
    on_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        call()
        if on_gpu:
            torch.cuda.synchronize()
    field = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    events = [(getattr(e, field) / 1000, e.count, e.key) for e in trace.key_averages()]
    events = sorted((event for event in events if event[0] > 0), reverse=True)
    total = (sum(e[0] for e in events), sum(e[1] for e in events), "all")
    for ms, count, name in [total, *events[:PROFILED_KERNELS]]:
        for noise in ("void ", "approx_linear::", "at::native::", "(anonymous namespace)::"):
            name = name.replace(noise, "")
        print(f"    {ms:8.3f} ms {count:5} x  {name[:100]}")


class Bench:
    """One model and one batch, measured in float32 first and then under each multiplier."""

    def __init__(self, title: str, build: Callable[[], nn.Module], settings: Settings) -> None:
        self.settings = settings
        layout = torch.channels_last if settings.channels_last else torch.contiguous_format
        with settings.device:
            self.model = build().to(memory_format=layout)
            images = torch.randn(settings.batch, 3, settings.size, settings.size)
            self.images = images.contiguous(memory_format=layout)
            self.labels = torch.randint(1000, (settings.batch,))
        # Without statistics of their own, random weights let the activations vanish or explode.
        torch.optim.swa_utils.update_bn([self.images], self.model)
        self.table = Table(title, "", HEADINGS)

    @torch.no_grad()
    def infer(self) -> Tensor:
        return self.model(self.images)

    def step(self) -> Tensor:
        loss = nn.functional.cross_entropy(self.model(self.images), self.labels)
        loss.backward()
        self.model.zero_grad()
        return loss.detach()

    def measure(self, call: Callable[[], Tensor]) -> Figures:
        device = self.settings.device
        _, peak = with_peak_bytes(call, device)
        held = sum(tensor.nbytes for tensor in (self.images, *self.model.parameters()))
        return Figures(milliseconds(call, device, 300), (peak + held) / 2**30)

    def in_float(self, training: bool = False) -> Figures:
        al.convert(self.model, None).train(training)
        call = self.step if training else self.infer
        call()
        return self.measure(call)

    def under(self, m: al.Multiplier, label: str, base: Figures, training: bool = False) -> Figures:
        model = al.convert(self.model, m, attention=m, gradient="ste")
        al.calibrate(model, [self.images], progress=False)
        if exact := al.coverage(model, self.images[:1]).exact_macs:
            raise SystemExit(f"{exact} MACs of {type(model).__name__} stayed exact")
        call = self.step if training else self.infer
        check(model.train() if training else al.freeze(model), call)
        ours = self.measure(call)
        self.table.row(label, ours.ms, base.ms, ours.gib, base.gib)
        if self.settings.profile:
            print_profile(call, self.settings.device)
        return ours


def at_most(case: str, measured: float, goal: float, unit: str = "ms") -> Target:
    return Target(case, measured, unit, goal, at_most=True)


def resnet50(settings: Settings) -> list[Target]:
    bench = Bench("ResNet-50 inference", torchvision.models.resnet50, settings)
    base = bench.in_float()
    few = bench.under(circuits.four_terms(), "4 terms", base)
    full = bench.under(circuits.full_rank(), "full rank", base)
    return [
        *(at_most("ResNet-50 inference, 4 terms", few.ms, goal) for goal in (24, 12)),
        at_most("ResNet-50 inference, full rank", full.ms, 55),
    ]


def training(settings: Settings) -> list[Target]:
    bench = Bench("ResNet-50 forward + backward", torchvision.models.resnet50, settings)
    ours = bench.under(circuits.four_terms(), "4 terms, ste", bench.in_float(True), training=True)
    case = "ResNet-50 forward + backward, 4 terms"
    return [at_most(case, ours.ms, 55), at_most(case, ours.gib, 7, "GiB")]


def mobilenet(settings: Settings) -> list[Target]:
    bench = Bench("MobileNetV2 inference", torchvision.models.mobilenet_v2, settings)
    base = bench.in_float()
    tables = {"4 terms": circuits.four_terms(), "full rank": circuits.full_rank()}
    return [
        at_most(f"MobileNetV2 inference, {label}", bench.under(m, label, base).ms, 12)
        for label, m in tables.items()
    ]


def vit(settings: Settings) -> list[Target]:
    build = partial(torchvision.models.vit_b_16, image_size=settings.size)
    bench = Bench("ViT-B/16 inference with attention", build, settings)
    base = bench.in_float()
    ours = bench.under(circuits.four_terms(), "4 terms", base)
    return [at_most("ViT-B/16 inference, 4 terms", ours.ms / base.ms, 1, "times float32")]


@torch.no_grad()
def small(settings: Settings) -> list[Target]:
    """Many calls in a row, so that the cost of Python and of the launches shows."""
    table = Table("A frozen 256 x 256 linear layer, batch 32", "", ["us a call", "float32 us"])
    layer = nn.Linear(256, 256, device=settings.device)
    x = torch.randn(32, 256, device=settings.device)

    def microseconds() -> float:
        def calls() -> None:
            for _ in range(SMALL_CALLS):
                layer(x)

        return 1000 * milliseconds(calls, settings.device, 500) / SMALL_CALLS

    layer(x)
    base, ratios = microseconds(), []
    for label, m in (("4 terms", circuits.four_terms()), ("full rank", circuits.full_rank())):
        al.freeze(al.calibrate(al.convert(layer, m), [x], progress=False))
        check(layer, partial(layer, x))
        ours = microseconds()
        table.row(label, ours, base)
        ratios.append(ours / base)
        if settings.profile:
            print_profile(partial(layer, x), settings.device)
    return [at_most("Frozen small layer, the slower table", max(ratios), 3, "times nn.Linear")]


# The small layer comes first: once the profiler has run, every launch is a little slower.
SECTIONS = {section.__name__: section for section in (small, mobilenet, resnet50, training, vit)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--size", type=int, default=224, help="of the images; a multiple of 16")
    parser.add_argument("--channels-last", action="store_true", help="for float32 too")
    parser.add_argument("--profile", action="store_true", help="print the kernels by time")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; pass --device cpu")
    device = torch.device(args.device)
    settings = Settings(device, args.batch, args.size, args.channels_last, args.profile)

    torch.manual_seed(0)
    print_machine(device)
    targets = [target for name in args.sections for target in SECTIONS[name](settings)]
    if (args.device, args.batch, args.size) == ("cuda", 64, 224):
        print_targets(targets)


if __name__ == "__main__":
    main()

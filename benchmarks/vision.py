"""The sections of models.py about torchvision's models, and a small layer."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torchvision
from checks import check_close, check_difference, check_layers, error_of
from comparison import Bench, Call
from report import Target
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

import approx_linear as al

SAMPLE = 4  # Images for calibrating and checking.
SMALL_CALLS = 200


def _converted(bench: Bench, model: nn.Module, sample: Tensor) -> nn.Module:
    ours = al.convert(copy.deepcopy(model), bench.multiplier, attention=bench.multiplier)
    return al.calibrate(ours, [sample], progress=False)


def _resnet(
    bench: Bench, layers: list[int], block: type = BasicBlock, classes: int = 1000
) -> ResNet:
    """A toy ends after its first stage."""
    model = ResNet(block, [1, 1, 1, 1] if bench.is_toy else layers, classes)
    if bench.is_toy:
        model.layer2 = model.layer3 = model.layer4 = nn.Identity()
        model.fc = nn.Linear(64 * block.expansion, classes)
    return model


def _settle(model: nn.Module, sample: Tensor) -> None:
    """Keeps random weights from letting activations vanish, or blowing one changed code up."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.bias.fill_(1.5)
        elif isinstance(module, nn.Linear) and not module.weight.any():
            module.reset_parameters()
    torch.optim.swa_utils.update_bn([sample], model)


@torch.no_grad()
def _fused(bench: Bench, name: str, build: Callable[[], nn.Module], goal: float) -> list[Target]:
    batch, size = (SAMPLE, 32) if bench.is_toy else (64, 224)
    with bench.device:
        model = build().half().to(memory_format=torch.channels_last)
        images = torch.randn(batch, 3, size, size).half().to(memory_format=torch.channels_last)
    sample = images[-SAMPLE:]
    _settle(model, sample)
    ours = _converted(bench, model.eval(), sample)
    fused = al.fuse(ours, sample)
    if left := al.coverage(ours, sample[:1]).exact_macs:
        raise SystemExit(f"{left} MACs of {name} stayed exact")
    check_layers(ours, partial(ours, sample))
    run = bench.graphed(partial(fused, images))
    # A deep model amplifies every change of rounding, so nudging its input sets the tolerance.
    unfused, found = ours(sample), fused(sample)
    check_close(f"{name}, fused,", found, unfused, 2 * error_of(ours(sample * 1.002), unfused))
    check_close(f"{name}, on the whole batch,", run()[-SAMPLE:], found, 0.02)
    ratio = bench.times(f"{name}, ms", run, bench.graphed(partial(model, images)))
    return [Target(f"{name}, fused", ratio, "times float16", goal, at_most=True)]


def resnet50(bench: Bench) -> list[Target]:
    return _fused(bench, "ResNet-50", partial(_resnet, bench, [3, 4, 6, 3], Bottleneck), 1)


def mobilenet(bench: Bench) -> list[Target]:
    return _fused(bench, "MobileNetV2", torchvision.models.mobilenet_v2, 1.5)


def vit(bench: Bench) -> list[Target]:
    toy = partial(torchvision.models.VisionTransformer, 32, 16, 2, 2, 32, 64)
    return _fused(bench, "ViT-B/16", toy if bench.is_toy else torchvision.models.vit_b_16, 2)


def _stepper(model: nn.Module, images: Tensor) -> Call:
    optimiser = torch.optim.SGD(model.train().parameters(), lr=1e-3, momentum=0.9)
    labels = torch.randint(10, images.shape[:1], device=images.device)

    def step() -> Tensor:
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimiser.step()
        return loss.detach()

    return step


def _cifar_steps(bench: Bench) -> tuple[Call, Call]:
    """Ours, and the one in float32."""
    batch, size = (2, 16) if bench.is_toy else (128, 32)
    with bench.device:
        model = _resnet(bench, [2, 2, 2, 2], classes=10)
        model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
        images = torch.randn(batch, 3, size, size)
    ours = _converted(bench, model, images)
    step = _stepper(ours, images)
    check_layers(ours, step)
    return step, _stepper(model, images)


def training(bench: Bench) -> list[Target]:
    ratio = bench.times("ResNet-18 step, ms", *_cifar_steps(bench), 300)
    return [Target("CIFAR ResNet-18, a training step", ratio, "times float32", 1.25, at_most=True)]


def replayed(bench: Bench) -> list[Target]:
    """The same step without the host."""
    bench.times("ResNet-18 graph, ms", *map(bench.graphed, _cifar_steps(bench)))
    return []


def difference(bench: Bench) -> list[Target]:
    batch, size = (2, 16) if bench.is_toy else (128, 128)
    check_difference(bench.multiplier, bench.device)
    with bench.device:
        model = _resnet(bench, [3, 4, 6, 3])
        images = torch.randn(batch, 3, size, size)
    ours, ste = (
        _stepper(al.convert(copy.deepcopy(model), bench.multiplier, gradient=gradient), images)
        for gradient in ("difference", "ste")
    )
    ratio = bench.times("ResNet-34 step, ms", ours, ste, 300)
    return [Target('ResNet-34, a step with "difference"', ratio, 'times "ste"', 2.5, at_most=True)]


@torch.no_grad()
def small(bench: Bench) -> list[Target]:
    """Many calls in a row, so that the cost of Python and of the launches shows."""
    layer = nn.Linear(256, 256, device=bench.device, dtype=torch.float16)
    x = torch.randn(32, 256, device=bench.device, dtype=torch.float16)
    ours = al.freeze(_converted(bench, layer, x))
    check_layers(ours, partial(ours, x))

    def calls(module: nn.Module) -> Tensor:
        for _ in range(SMALL_CALLS - 1):
            module(x)
        return module(x)

    ratio = bench.times(
        f"{SMALL_CALLS} small layers, ms", partial(calls, ours), partial(calls, layer)
    )
    return [Target("A small frozen layer", ratio, "times nn.Linear", 3, at_most=True)]

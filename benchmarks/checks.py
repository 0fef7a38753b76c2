"""Checks of a model's answers, which end the benchmark before a wrong one is timed."""

from collections.abc import Callable
from unittest.mock import patch

import torch
from torch import Tensor, nn

import approx_linear as al
from approx_linear.functional.gradients import derivatives
from approx_linear.models.sites import products
from approx_linear.nn import ApproxModule
from approx_linear.nn.observers import Observation, observe

LAYERS, CHANNELS, ROWS = 6, 4, 4
TF32_TOLERANCE = 2e-3


def error_of(found: Tensor, expected: Tensor) -> float:
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def check_close(name: str, found: Tensor, expected: Tensor, tolerance: float) -> None:
    error = error_of(found, expected)
    if not error <= tolerance:
        raise SystemExit(f"{name} is wrong by {error:.3g} of its norm")


def check_difference(m: al.Multiplier, device: torch.device) -> None:
    """Checks a convolution's gradients from a table's terms against those that look it up."""
    x = torch.randn(4, 64, 8, 8, device=device, requires_grad=True)
    layer = al.ApproxConv2d(64, 64, 3, padding=1, multiplier=m, gradient="difference").to(device)
    out = layer(x)
    grad = torch.randn_like(out)
    found = torch.autograd.grad(out, (x, layer.weight), grad, retain_graph=True)
    with patch.object(derivatives, "low_rank", return_value=None):
        looked_up = torch.autograd.grad(out, (x, layer.weight), grad)
    for name, ours, expected in zip(("input", "weight"), found, looked_up, strict=True):
        check_close(f"the {name}'s gradient", ours, expected, TF32_TOLERANCE)


def check_layers(model: nn.Module, call: Callable[[], Tensor]) -> None:
    """Checks the first and last layers with weights, and some between, as `call` runs them."""
    layers = [(layer, name) for name, layer in products(model).items() if layer.activations == 1]
    waiting = dict([*layers[:: len(layers) // LAYERS + 1], *layers[1:3], layers[-1]])

    @torch.no_grad()
    def compare(layer: ApproxModule, seen: Observation) -> None:
        check_close(waiting.pop(layer) or "the layer", *_sample(layer, seen), 0)

    with observe(list(waiting), compare):
        out = call()
    if waiting or not out.isfinite().all():
        raise SystemExit(f"the output is not finite, or these never ran: {list(waiting.values())}")


def _sample(layer: ApproxModule, seen: Observation) -> tuple[Tensor, Tensor]:
    """A few channels of the last image or the last rows, and the reference's."""
    x, w, window, arithmetic = (
        seen.x.values,
        seen.w.values[:CHANNELS],
        seen.window,
        layer.arithmetic,
    )
    bias = None if seen.bias is None else seen.bias[:CHANNELS]
    if not arithmetic.per_token:
        given = {"scale": seen.x.scale, "zero_point": seen.x.zero_point}
        arithmetic = arithmetic.replace(input_format=al.Format(seen.x.format.name, **given))
    if window is None:
        rows, out = (each.flatten(0, -2)[-ROWS:] for each in (x, seen.out))
        return out[:, :CHANNELS], al.reference.linear(rows, w, bias, arithmetic)
    groups = 1 if window.groups == 1 else CHANNELS
    geometry = (window.stride, window.padding_before, window.dilation, groups)
    expected = al.reference.conv2d(x[-1:, : w.shape[1] * groups], w, bias, arithmetic, *geometry)
    return seen.out[-1:, :CHANNELS], expected

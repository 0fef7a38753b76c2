"""After any calls, and Ctrl-C at any line of one, a model computes what a fresh one would."""

import copy
import io
import random
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from interrupts import interrupted
from layers import noisy, repeatable, values  # noqa: F401
from torch import nn

import approx_linear as al
from approx_linear import reference

X = values(6, 8)
LAYERS = ("0", "2")
MULTIPLIERS = (noisy(True), noisy(False), "drum:k=3", None)


def blank():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)).eval()


@dataclass(frozen=True)
class Settings:
    """All that a model's outputs should depend on. A float layer keeps its ranges for later."""

    weights: dict
    multipliers: dict
    ranges: dict

    def build(self):
        model = blank()
        model.load_state_dict(self.weights)
        for name, multiplier in self.multipliers.items():
            al.convert(model, {name: multiplier}).get_submodule(name).ranges = self.ranges.get(name)
        return model

    def calibrated(self, x):
        inputs = {"0": x, "2": replace(self, multipliers={}).build()[:2](x).detach()}
        found = {name: reference.ranges(inputs[name]) for name in self.multipliers}
        return replace(self, ranges=self.ranges | found)


class Walk:
    """Each step does something to the model, and what that should mean to the settings."""

    def __init__(self, seed):
        self.random, self.model = random.Random(seed), blank()
        self.settings = Settings(copy.deepcopy(self.model.state_dict()), {}, {})
        self.saved = None

    def batch(self):
        return values(5, 8, seed=self.random.randrange(99)) * self.random.choice((0.5, 1, 3))

    def attempt(self, call, after):
        """Ctrl-C leaves the model as it was before the call, or after it."""
        line = self.random.randrange(1, 1500) if self.random.random() < 0.3 else -1
        if not interrupted(call, line) or self.is_like(after):
            self.settings = after

    def is_like(self, settings):
        expected = settings.build()
        pairs = zip(self.model, expected, strict=True)
        return all(type(a) is type(b) for a, b in pairs) and self.output(self.model).equal(
            self.output(expected)
        )

    def output(self, model):
        with torch.no_grad():
            return model(X)

    def convert(self):
        name, multiplier = self.random.choice(LAYERS), self.random.choice(MULTIPLIERS)
        chosen = {**self.settings.multipliers, name: multiplier}
        after = replace(self.settings, multipliers={n: m for n, m in chosen.items() if m})
        self.attempt(lambda: al.convert(self.model, {name: multiplier}), after)

    def calibrate(self):
        if self.settings.multipliers:
            x = self.batch()
            after = self.settings.calibrated(x)
            self.attempt(lambda: al.calibrate(self.model, [x], progress=False), after)

    def freeze(self):
        if self.settings.multipliers:
            self.attempt(lambda: al.freeze(self.model), self.settings)

    def train(self):
        x, fresh = self.batch(), self.settings.build()
        for model in (self.model, fresh):
            model.train().zero_grad()
            model(x).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            model.eval()
        moved = {name: fresh.get_submodule(name).ranges for name in self.settings.multipliers}
        weights = dict(fresh.named_parameters())
        self.settings = replace(self.settings, weights=weights, ranges=self.settings.ranges | moved)

    def train_on_nan(self):
        self.model.train()(X * torch.nan)
        self.model.eval()

    def write_to_a_weight(self):
        with torch.no_grad():
            self.model[0].weight.neg_()
        weights = self.settings.weights
        self.settings = replace(self.settings, weights=weights | {"0.weight": -weights["0.weight"]})

    def move(self):
        if self.random.random() < 0.5:
            self.model.double().float()
        else:
            self.model.to("meta").to_empty(device="cpu")
            self.model.load_state_dict(self.settings.weights)

    def copy(self):
        self.model = copy.deepcopy(self.model)

    def pickle(self):
        file = io.BytesIO()
        torch.save(self.model, file)
        self.model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    def save(self):
        self.saved = copy.deepcopy(self.model.state_dict()), self.settings

    def load(self):
        if self.saved is None:
            return
        (state, saved), own = self.saved, self.settings
        self.model.load_state_dict(state, strict=False)
        multipliers = {name: saved.multipliers.get(name, "exact") for name in own.multipliers}
        ranges = {n: saved.ranges.get(n) for n in own.multipliers if n in saved.multipliers}
        multipliers = multipliers if saved.multipliers else own.multipliers
        self.settings = Settings(saved.weights, multipliers, own.ranges | ranges)


STEPS = (
    *("convert", "convert", "calibrate", "freeze", "freeze", "train", "train_on_nan"),
    *("write_to_a_weight", "move", "copy", "pickle", "save", "load"),
)


@pytest.mark.parametrize("seed", range(12))
def test_a_model_computes_what_a_fresh_one_with_its_settings_does(seed):
    walk, taken = Walk(seed), []
    for _ in range(40):
        taken.append(walk.random.choice(STEPS))
        getattr(walk, taken[-1])()
        assert walk.is_like(walk.settings), taken


def attention():
    layer = nn.MultiheadAttention(8, 2).eval()
    return layer, lambda m: al.convert(m, "drum", attention="drum"), lambda m: m(X, X, X)[0]


def calibration():
    model = al.convert(blank(), "drum")
    return model, lambda m: al.calibrate(m, [2 * X], progress=False), lambda m: m(X)


def recovery():
    model = al.convert(blank().append(nn.BatchNorm1d(3)).eval(), noisy(True))
    return model, lambda m: al.recover(m, [X], progress=False), lambda m: m(X)


@pytest.mark.parametrize("case", [attention, calibration, recovery])
def test_ctrl_c_leaves_the_model_as_it_was_before_or_after(case):
    source, call, run = case()
    done = copy.deepcopy(source)
    call(done)
    outcomes, line = [run(source), run(done)], 1
    assert not outcomes[0].equal(outcomes[1])
    while interrupted(partial(call, model := copy.deepcopy(source)), line):
        assert torch.is_grad_enabled()
        assert not torch._C._len_torch_function_stack()
        assert any(run(model).equal(outcome) for outcome in outcomes), line
        line += 1 + line // 12
    assert line > 100


def test_a_warning_of_convert_names_the_callers_line():
    with pytest.warns(UserWarning, match="no layer to convert") as caught:
        al.convert(nn.ReLU(), "drum")
    assert caught[0].filename == __file__

"""What a user of the release makes and stores: multipliers, converted models and results."""

import dataclasses
from collections.abc import Mapping

import torch

import approx_linear as al
from release.models import Values, float_model

SIGNED, UNSIGNED = "mitchell:bits=5x4", "truncated:columns=3,bits=4,signed=false"
COSTS = {"power_mw": 0.25, "area_um2": 310.5, "delay_ns": 1.5}

# A stored C model holds only a digest of its source, so not a character of these may change.
INTEGER_SOURCE = """
#include <stdint.h>
#define KEPT 0xfffc  /* Two bits of the activation are dropped. */
typedef struct { uint32_t low, high; } halves;
static const uint8_t BIAS[2] = {1, 3};
static uint32_t cut(uint16_t x);
static inline char unreached(halves h) { if (h.low) { return '}'; } return "{"[0]; }
static uint32_t
cut(uint16_t x) { return x & KEPT; }  // Reached through its prototype.
uint32_t mul16u(uint16_t x, uint16_t w) { return cut(x) * w + BIAS[w & 1]; }
"""
FLOAT_SOURCE = "float shrunk(float x, float w) { return x * w * 0.875f; }"


def load_sources():
    return al.load(INTEGER_SOURCE), al.load(FLOAT_SOURCE)


def multipliers():
    """One of each kind of circuit, by the name of its files."""
    table = al.Multiplier.from_table(al.multiplier(SIGNED).table() + 1, True, name="own", **COSTS)
    side = torch.arange(8)
    mantissas = (side[:, None] + side) % 8 + 128 * (side[:, None] + side > 7)
    integer_model, float_model = load_sources()
    return {
        "table": table,
        "gradient_tables": al.multiplier(UNSIGNED).with_gradients(*Values()(2, 16, 16)),
        "wide_formula": al.multiplier("drum:k=5,bits=16x12"),
        "sign_magnitude_array": al.multiplier(
            "truncated:columns=7,bits=16,signed=false"
        ).sign_magnitude(),
        "float_formula": al.multiplier("lmul:format=float16,mantissa=4,subnormals=true"),
        "mantissa_table": al.Multiplier.from_mantissa_table(mantissas, name="adder"),
        "exact": al.multiplier("exact"),
        "c_integer": integer_model.sign_magnitude().skip_zeros().swapped(),
        "c_float": float_model,
    }


def multiplier_results(m, device):
    values = Values(device)
    x, w = values(2, 64).cpu()
    if not m.is_float:
        x, w = (
            ((v if m.signed else v.abs()) * 2 ** (bits - m.signed)).long()
            for v, bits in zip((x, w), m.bits, strict=True)
        )
    results = {"products": m(x, w), "swapped": m.swapped()(w, x)}
    results["linear"] = al.functional.linear(values(3, 9), values(4, 9), multiplier=m)
    return results | dict(zip(("d_x", "d_w"), m.gradients or (), strict=False))


def train_a_step(model, x):
    model.train().zero_grad()
    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    model.zero_grad()
    return model.eval()


def _recover(model, x):
    al.recover(model, [x], progress=False)
    return model


def _adjust(model, x):
    codes = torch.arange(16).flip(0)
    model[0].adjustment = al.nn.Adjustment(True, codes, Values()(8))
    return al.freeze(model)


def _freeze(model, x):
    return al.freeze(model)


def _keep(model, x):
    return model


_OPTIONS = {"per_channel": False, "range_momentum": 0.25, "gradient": "difference:window=2"}
_ATTENTION = {"attention": UNSIGNED}
MODELS = {
    # The float model, its multipliers and options, and what happens after calibration.
    "calibrated": ("cnn", {"*": SIGNED, "4": UNSIGNED, "6": None}, {}, _keep),
    "frozen": ("cnn", {"*": SIGNED, "4": UNSIGNED, "6": "drum:k=5,bits=12"}, {}, _freeze),
    "frozen_per_tensor": ("conv1d", UNSIGNED, {"per_channel": False}, _freeze),
    "per_token": ("mlp", SIGNED, {"per_token": True}, _keep),
    "recovered": ("normed_cnn", UNSIGNED, {}, _recover),
    "adjusted": ("mlp", UNSIGNED, {}, _adjust),
    "trained": ("mlp", SIGNED, _OPTIONS, train_a_step),
    "subclasses": ("subclasses", SIGNED, {}, _freeze),
    "own_attention": ("own_attention", SIGNED, _ATTENTION, _keep),
    "fused_attention": ("fused_attention", SIGNED, _ATTENTION, _keep),
    "multihead": ("multihead", SIGNED, _ATTENTION, _freeze),
    "encoder": ("encoder", SIGNED, _ATTENTION, _keep),
    "returned_to_float": ("own_attention", SIGNED, _ATTENTION, lambda m, x: al.convert(m, None)),
}


def converted(name):
    base, choices, options, finish = MODELS[name]
    model, x = float_model(base)
    return finish(al.calibrate(al.convert(model, choices, **options), [x], progress=False), x)


def reconverted(name, model):
    """With other multipliers. Stored ranges still apply, and what `recover` did is undone."""
    attention = {"attention": "exact_uint8"} if "attention" in MODELS[name][2] else {}
    return al.convert(model, "mitchell", **attention)


def layer_settings(model):
    """The public state of each approximate layer."""
    names = "multiplier gradient kernel per_token per_channel range_momentum frozen ranges"
    return {
        path: {name: plain(getattr(layer, name)) for name in [*names.split(), "adjustment"]}
        for path, layer in model.named_modules()
        if isinstance(layer, al.nn.ApproxModule)
    }


def records():
    model, x = float_model("mlp")
    target = model(x).detach()
    names = ["mitchell:bits=4", "truncated:columns=2,bits=4"]
    candidates = [al.multiplier(n).replace(power_mw=i + 1.0) for i, n in enumerate(names)]
    reference = al.multiplier("exact_int4").replace(power_mw=4.0)
    study = model, candidates, lambda model: -(model(x) - target).abs().mean().item()
    settings = {"example": x, "reference": reference, "store": False, "progress": False}
    found = {
        "assignment": al.Assignment({"0": candidates[0], "2": None}),
        "metrics": candidates[0].metrics(),
        "sweep": al.sweep(*study, **settings),
        "sensitivity": al.sensitivity(*study, **settings),
        "search": al.search(*study, max_drop=10.0, budget=12, **settings),
    }
    al.convert(model, candidates[0])
    found["coverage"] = al.coverage(model, x)
    found["workload"] = al.workload(model, [x], progress=False)
    found["recovery"] = al.recover(model, [x], progress=False)
    return found


def plain(value):
    """JSON for a value. An object becomes its public fields, each with a dot before its name."""
    if isinstance(value, al.Multiplier):
        names = ("name", "bits", "signed", "is_float", *COSTS)
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.name[0] != "_"]
    elif isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    elif isinstance(value, tuple | list):
        return [plain(item) for item in value]
    else:
        return value.tolist() if isinstance(value, torch.Tensor) else value
    return {f".{name}": plain(getattr(value, name)) for name in names}

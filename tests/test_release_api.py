"""Every call and command line of release 0.1 still binds. New optional arguments may come."""

import json
from functools import reduce

import pytest
from release import DATA, surface

import approx_linear as al

SIGNATURES = json.loads((DATA / "signatures.json").read_text())
COMMANDS = json.loads((DATA / "commands.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
LAYERS = {
    "ApproxLinear": lambda: al.ApproxLinear(2, 2),
    "ApproxConv1d": lambda: al.ApproxConv1d(1, 1, 1),
    "ApproxConv2d": lambda: al.ApproxConv2d(1, 1, 1),
    "ApproxMatmul": al.ApproxMatmul,
    "ApproxMultiheadAttention": lambda: al.ApproxMultiheadAttention(2, 1),
    "nn.ApproxModule": lambda: al.ApproxLinear(2, 2),
}


def breaks(old, new):
    """Why some call that suits the parameters `old` would not suit `new`."""
    today = {name: (kind, default) for name, kind, default in new}
    kinds = {kind for kind, _ in today.values()}
    places = [name for name, kind, _ in new if kind in POSITIONAL]
    passed = set()
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in kinds:
                yield f"*{name} is gone"
            continue
        if kind in POSITIONAL:
            found = places[place] if place < len(places) else None
            if found is None or (kind != "POSITIONAL_ONLY" and found != name):
                yield f"{name} has left place {place}"
                continue
            name = found
        passed.add(name)
        if name not in today:
            if "VAR_KEYWORD" not in kinds:
                yield f"{name} is gone"
        elif kind != "POSITIONAL_ONLY" and today[name][0] == "POSITIONAL_ONLY":
            yield f"{name} is no keyword"
        elif default not in (None, today[name][1]):
            yield f"the default of {name} was {default}"
    for name, (kind, default) in today.items():
        if name not in passed and default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


def test_the_public_names_remain():
    missing = []
    for path in SIGNATURES:
        owner, _, name = path.rpartition(".")
        if owner in LAYERS:
            names = [name] * hasattr(LAYERS[owner](), name)
        elif f"{owner}.".lstrip(".") in surface.MODULES:
            names = surface.MODULES[f"{owner}.".lstrip(".")].__all__
        else:
            cls = reduce(getattr, owner.split("."), al)
            names = [*dir(cls), *surface.members(cls)]
        missing += [path] * (name not in names)
    assert missing == []


def test_every_call_still_binds():
    found = [
        f"{path}: {reason}"
        for path, old in SIGNATURES.items()
        if old is not None
        for reason in breaks(old, surface.parameters(reduce(getattr, path.split("."), al)))
    ]
    assert found == []


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w=1, *, k=2: 0, None),
        (lambda x, w=1, more=0, **keywords: 0, None),
        (lambda x, more=0, w=1, *, k=2: 0, "w has left place 1"),
        (lambda x, /, w=1, *, k=2: 0, "x is no keyword"),
        (lambda x, w=1: 0, "k is gone"),
        (lambda x, w=1, *, k=3: 0, "the default of k was 2"),
        (lambda x, w=1, *, k=2, more: 0, "more is new and required"),
    ],
)
def test_a_break_is_noticed(function, reason):
    old = surface.parameters(lambda x, w=1, *, k=2: 0)
    assert next(breaks(old, surface.parameters(function)), None) == reason


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_line_still_parses(command):
    old, new = COMMANDS[command], surface.commands()[command]
    assert old.keys() - new.keys() == set()
    for name, now in new.items():
        was = old.get(name, {"required": False})
        assert was["required"] or not now["required"], name
        if name in old:
            assert (now["nargs"], now["default"]) == (was["nargs"], was["default"]), name
            if now["choices"] is not None:
                assert was["choices"] is not None, name
                assert set(was["choices"]) <= set(now["choices"]), name

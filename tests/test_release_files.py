"""What release 0.1 wrote still loads whole, gives the same results and can be worked on."""

import copy
import io
import json
import pickle
from functools import partial

import pytest
import torch
from release import DATA, objects
from release.models import float_model
from safetensors.torch import load_file

import approx_linear as al

OUTPUTS = load_file(DATA / "outputs.safetensors")
FIELDS = json.loads((DATA / "fields.json").read_text())
WITHOUT_FLOAT_KERNELS = ("mlp", "cnn", "conv1d", "subclasses")

same = partial(torch.testing.assert_close, rtol=0, atol=0, check_device=False)
close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5, check_device=False)
each_model = pytest.mark.parametrize("name", objects.MODELS)


def stored(folder):
    return [key.removeprefix(f"{folder}/") for key in FIELDS if key.startswith(f"{folder}/")]


def read_like(value, old):
    """`objects.plain(value)`, but of each object only the fields that `old` has."""
    if isinstance(old, dict) and any(key.startswith(".") for key in old):
        return {key: read_like(getattr(value, key[1:]), item) for key, item in old.items()}
    if isinstance(old, dict):
        return {key: read_like(item, old.get(key)) for key, item in value.items()}
    if isinstance(old, list) and not isinstance(value, torch.Tensor):
        return [read_like(*pair) for pair in zip(value, old, strict=True)]
    return objects.plain(value)


def load_model(name, device="cpu"):
    """The pickled model, and its input."""
    model = torch.load(DATA / f"models/{name}.pt", map_location=device, weights_only=False)
    return model, float_model(objects.MODELS[name][0])[1].to(device)


def check_output(found, name, stage="output"):
    has_float_layer = stage == "float" or (stage == "output" and name == "calibrated")
    is_exact = objects.MODELS[name][0] in WITHOUT_FLOAT_KERNELS and not has_float_layer
    (same if is_exact else close)(found, OUTPUTS[f"models/{name}/{stage}"])


def check_settings(model, name, ignored=()):
    layers = {n: m for n, m in model.named_modules() if isinstance(m, al.nn.ApproxModule)}
    assert layers.keys() == FIELDS[f"models/{name}"].keys()
    for path, settings in FIELDS[f"models/{name}"].items():
        old = {f".{key}": value for key, value in settings.items() if key not in ignored}
        assert read_like(layers[path], old) == old, path


@pytest.fixture(autouse=True)
def without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(scope="module")
def made_today():
    """Making them loads the C sources, which a stored model needs first."""
    return objects.multipliers()


def test_every_name_in_a_pickle_resolves():
    unpickler = pickle.Unpickler(io.BytesIO())
    for path in (DATA / "pickled_names.txt").read_text().split():
        assert callable(unpickler.find_class(*path.rsplit(".", 1))), path


@pytest.mark.parametrize("suffix", ["pickle", "npz", "pt", "safetensors"])
@pytest.mark.parametrize("name", stored("multipliers"))
def test_a_multiplier_loads(name, suffix, device, made_today):
    path, key = DATA / f"multipliers/{name}.{suffix}", f"multipliers/{name}"
    m = pickle.loads(path.read_bytes()) if suffix == "pickle" else al.load(path)
    assert read_like(m, FIELDS[key]) == FIELDS[key]
    assert m == made_today[name] == pickle.loads(pickle.dumps(m))
    found = {f"{key}/{k}": result for k, result in objects.multiplier_results(m, device).items()}
    assert found.keys() == {k for k in OUTPUTS if k.startswith(f"{key}/")}
    for k, result in found.items():
        (close if m.is_float and k.endswith("linear") else same)(result, OUTPUTS[k])


@each_model
def test_a_pickled_model_gives_its_output(name, device):
    model, x = load_model(name, device)
    check_settings(model, name)
    with torch.no_grad():  # Only then would torch's fused paths skip the layers.
        check_output(model(x), name)
    check_output(load_model(name)[0].to(device)(x), name)


@pytest.mark.parametrize("name", ["own_attention", "fused_attention", "multihead"])
def test_pickled_attention_gets_its_roles(name):
    layers = [m for m in load_model(name)[0].modules() if isinstance(m, al.ApproxMatmul)]
    assert [layer.role for layer in layers] == ["qk", "pv"]


@each_model
def test_a_pickled_model_is_copied_and_saved_again(name):
    model, x = load_model(name)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        check_settings(twin, name)
        check_output(twin(x), name)


@each_model
@pytest.mark.parametrize("source", ["file", "pickled model"])
def test_a_state_dict_loads(name, source):
    base, _, options, _ = objects.MODELS[name]
    model, x = float_model(base)
    if FIELDS[f"models/{name}"]:
        choices = {"*": "exact_int4"} | ({"6": None} if name == "calibrated" else {})
        al.convert(model, choices, attention="exact_int4" if "attention" in options else None)
    if source == "file":
        model.load_state_dict(load_file(DATA / f"models/{name}.safetensors"))
    else:
        model.load_state_dict(load_model(name)[0].state_dict())
    check_settings(model, name, ignored=["frozen"])
    check_output(model(x), name)


@each_model
def test_a_pickled_model_is_converted_again_and_back(name, device):
    model, x = load_model(name, device)
    check_output(objects.reconverted(name, model)(x), name, "reconverted")
    check_output(al.convert(model, None)(x), name, "float")
    original = float_model(objects.MODELS[name][0])[0]
    assert [type(m) for m in model.modules()] == [type(m) for m in original.modules()]
    assert not any(m._forward_pre_hooks or m._load_state_dict_pre_hooks for m in model.modules())
    assert model.state_dict().keys() == original.state_dict().keys()


@each_model
def test_a_pickled_model_is_configured_and_trained(name, device):
    model, x = load_model(name, device)
    layers = [m for m in model.modules() if isinstance(m, al.nn.ApproxModule)]
    for layer in layers:
        layer.configure(multiplier="mitchell", per_channel=False, range_momentum=0.5)
    before = [parameter.clone() for parameter in model.parameters()]
    objects.train_a_step(model, x)
    for old, new in zip(before, model.parameters(), strict=True):
        assert new.isfinite().all()
        assert new.dim() == 1 or not torch.equal(old, new)
    for layer in layers:
        assert (layer.multiplier.name, layer.per_channel, layer.frozen) == (
            "mitchell",
            False,
            False,
        )


@pytest.mark.parametrize("name", stored("records"))
def test_a_pickled_result_keeps_its_fields(name):
    record = pickle.loads((DATA / f"records/{name}.pickle").read_bytes())
    old = FIELDS[f"records/{name}"]
    assert type(record) is getattr(al, name.title())
    for each in (record, pickle.loads(pickle.dumps(record))):
        assert read_like(each, old) == old
    assert repr(record) == repr(copy.deepcopy(record))


def test_pickled_results_are_still_of_use(tmp_path):
    found = {path.stem: pickle.loads(path.read_bytes()) for path in DATA.glob("records/*")}
    for name in ("sweep", "sensitivity", "search"):
        found[name].to_csv(tmp_path / "table.csv")
        assert "mitchell:bits=4" in (tmp_path / "table.csv").read_text()
    for assignment in (found["assignment"], found["search"].best.assignment):
        assignment.save(tmp_path / "assignment.json")
        model = al.convert(float_model("mlp")[0], tmp_path / "assignment.json")
        assert model[0].multiplier == assignment["0"]
    found["workload"].save(tmp_path / "workload.npz")
    metrics = al.Workload.load(tmp_path / "workload.npz").metrics("mitchell:bits=4")
    assert metrics == found["workload"].metrics("mitchell:bits=4")
    assert found["coverage"].approximate_macs == 6 * (12 * 8 + 8 * 3)

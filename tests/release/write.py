"""Writes tests/data/release_0_1. It runs under the release, and never under today's package:

cd tests && PYTHONPATH=/a/built/checkout/of/e0fd744 python -m release.write
"""

import inspect
import io
import json
import pickle
import pickletools
import subprocess
import zipfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import approx_linear as al
from release import DATA, objects, results, surface
from release.models import float_model

COMMIT = "e0fd744"
PROTOCOL = 2  # That of torch.save. It spells out each class and function in one opcode.


def write_json(name, entries):
    """One line for each entry."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (DATA / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_tensors(name, tensors):
    copies = {key: t.detach().contiguous().clone() for key, t in tensors.items()}
    save_file(copies, DATA / name)


def write_surface():
    """A signature for what is called, and None for an attribute."""
    found = {}
    for name, value in surface.public_objects().items():
        parameters = None if value is al.Assignment else surface.parameters(value)
        # A Multiplier is made by its static methods, and the other two are never called.
        is_called = value not in (al.Multiplier, al.nn.ApproxModule, al.ApproxLinearFunction)
        found[name] = parameters if is_called else None
        if value is al.ApproxLinearFunction:  # Only its `apply` is called, as a result shows.
            continue
        if inspect.isclass(value) and name.removeprefix("nn.") not in found.keys() - {name}:
            for member in surface.members(value):
                method = getattr(value, member, None)
                is_method = inspect.isroutine(method) and not inspect.isdatadescriptor(method)
                found[f"{name}.{member}"] = surface.parameters(method) if is_method else None
    write_json("signatures.json", found)
    write_json("commands.json", surface.commands())


def write_objects():
    tensors, fields = {}, {}
    for name, m in objects.multipliers().items():
        (DATA / f"multipliers/{name}.pickle").write_bytes(pickle.dumps(m, PROTOCOL))
        for suffix in ("npz", "pt", "safetensors"):
            m.save(DATA / f"multipliers/{name}.{suffix}")
        fields[f"multipliers/{name}"] = objects.plain(m)
        for key, tensor in objects.multiplier_results(m, "cpu").items():
            tensors[f"multipliers/{name}/{key}"] = tensor
    for name, (base, *_) in objects.MODELS.items():
        model, x = objects.converted(name), float_model(base)[1]
        torch.save(model, DATA / f"models/{name}.pt")
        write_tensors(f"models/{name}.safetensors", model.state_dict())
        fields[f"models/{name}"] = objects.layer_settings(model)
        tensors[f"models/{name}/output"] = model(x)
        tensors[f"models/{name}/reconverted"] = objects.reconverted(name, model)(x)
        tensors[f"models/{name}/float"] = al.convert(model, None)(x)
    for name, record in objects.records().items():
        (DATA / f"records/{name}.pickle").write_bytes(pickle.dumps(record, PROTOCOL))
        fields[f"records/{name}"] = objects.plain(record)
    write_tensors("outputs.safetensors", tensors)
    write_json("fields.json", fields)


def write_pickled_names():
    """Those in the fixtures, and the public ones, which a user's own object may refer to."""
    names = {f"{v.__module__}.{v.__qualname__}" for v in surface.public_objects().values()}
    streams = [path.read_bytes() for path in DATA.glob("*/*.pickle")]
    for path in DATA.glob("models/*.pt"):
        with zipfile.ZipFile(path) as archive:
            streams.append(archive.read(f"{path.stem}/data.pkl"))
    for stream in streams:
        opcodes = pickletools.genops(io.BytesIO(stream))
        names |= {text.replace(" ", ".") for code, text, _ in opcodes if code.name == "GLOBAL"}
    own = sorted(name for name in names if name.startswith("approx_linear."))
    (DATA / "pickled_names.txt").write_text("\n".join(own) + "\n")


def main():
    package = Path(al.__file__).parent
    if subprocess.run(["git", "diff", "--quiet", COMMIT, "."], cwd=package, check=False).returncode:
        raise SystemExit(f"{package} is not {COMMIT}; put a checkout of that on PYTHONPATH")
    for folder in ("multipliers", "models", "records"):
        (DATA / folder).mkdir(parents=True, exist_ok=True)
    values = torch.rand(2048, generator=torch.Generator().manual_seed(0)) * 2 - 1
    write_tensors("values.safetensors", {"values": values})
    cases = results.EXACT | results.CLOSE
    write_tensors("results.safetensors", {name: case("cpu") for name, case in cases.items()})
    write_surface()
    write_objects()
    write_pickled_names()


if __name__ == "__main__":
    main()

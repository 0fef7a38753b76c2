"""ApproxFlow's quantised LeNet gives its published accuracies, with its own scales."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import approx_linear as al

LAYERS = ("conv1", "conv2", "conv3", "fc1", "fc_logits")
IMAGES = 1000


@pytest.fixture(scope="module")
def data():
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    if not folder.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist, or FASHION_MNIST naming its files")

    def read(name, header, count):
        with gzip.open(folder / name) as file:
            return torch.tensor(np.frombuffer(file.read(header + count), np.uint8, offset=header))

    images = read("t10k-images-idx3-ubyte.gz", 16, IMAGES * 784).view(-1, 1, 28, 28)
    return images / 255, read("t10k-labels-idx1-ubyte.gz", 8, IMAGES)


class LeNet(nn.Module):
    def __init__(self, arrays):
        super().__init__()
        self.formats = {}
        input_format = al.Format("uint8", scale=1 / 255)
        for name in LAYERS:
            own = {key.removeprefix(f"{name}_"): value for key, value in arrays.items()}
            weight_format = al.Format("uint8", scale=own["scale"], zero_point=own["zero_point"])
            weight = weight_format.scale * (
                torch.tensor(own["codes"]).int() - weight_format.zero_point
            )
            outputs, inputs, *taps = weight.shape
            layer = (
                nn.Conv2d(inputs, outputs, taps, padding=2) if taps else nn.Linear(inputs, outputs)
            )
            bias = torch.tensor(own["bias"]).float() * input_format.scale * weight_format.scale
            layer.load_state_dict({"weight": weight, "bias": bias})
            self.add_module(name, layer)
            self.formats[name] = {"input_format": input_format, "weight_format": weight_format}
            input_format = al.Format(
                "uint8", scale=own["output_scale"], zero_point=own["output_zero_point"]
            )
        self.logits = input_format

    def forward(self, x):
        for conv in (self.conv1, self.conv2, self.conv3):
            x = nn.functional.max_pool2d(conv(x).relu(), 2, ceil_mode=True)
        x = self.fc1(x.permute(0, 2, 3, 1).flatten(1)).relu()
        return self.logits.quantize(self.fc_logits(x)).codes


@pytest.mark.parametrize(("swapped", "published"), [(False, 919), (True, 652)])
def test_the_published_accuracy(swapped, published, data, reference_folder, device):
    m = al.load(reference_folder / "formats" / "approxflow_heam.txt")
    m = m.swapped() if swapped else m
    with np.load(reference_folder / "quantised" / "approxflow_lenet.npz") as arrays:
        model = LeNet(dict(arrays)).to(device)
    al.convert(model, {name: al.Arithmetic(m, **own) for name, own in model.formats.items()})
    images, labels = data
    with torch.no_grad():
        guesses = al.freeze(model)(images.to(device)).cpu().numpy().argmax(1)
    assert abs((guesses == labels.numpy()).sum() - published) <= 3

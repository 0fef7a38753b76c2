"""The products of other tools and of published circuits, from what their own code does."""

import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import approx_linear as al


def approxtrain_product(entries, x, w):
    """It indexes by the leading bits of two float32 mantissas, and rounds nothing."""
    bits = len(entries).bit_length() - 1
    a, b = struct.unpack("2I", struct.pack("2f", x, w))
    entry = int(entries[(a & 0x7FFFFF) >> 23 - bits, (b & 0x7FFFFF) >> 23 - bits])
    exponent = (a >> 23 & 255) + (b >> 23 & 255) - 254 + (entry >> 7)
    return (-1) ** ((a ^ b) >> 31) * (1 + (entry & 127) / len(entries)) * 2.0**exponent


@pytest.mark.parametrize("bits", [1, 3, 7])
def test_a_file_of_approxtrain_gives_its_products(bits, tmp_path, device):
    side = 1 << bits
    total = np.add.outer(range(side), range(side))
    entries = (total % side + total // side * 128).astype(np.uint8)
    entries.tofile(tmp_path / "m.bin")
    x, w = torch.randn(2, 300, generator=torch.Generator().manual_seed(0))
    pairs = zip(x.tolist(), w.tolist(), strict=True)
    expected = [approxtrain_product(entries, *pair) for pair in pairs]
    m = al.load(tmp_path / "m.bin")
    assert m(x, w).tolist() == expected
    out = al.functional.linear(x[:, None].to(device), w[:, None].to(device), None, m)
    assert out.diagonal().tolist() == expected
    assert al.load(tmp_path / "m.bin", format="bfloat16")(1.999, 1.0) == 2


def test_a_rough_table_of_one_bit_is_recognised(tmp_path):
    (tmp_path / "m.bin").write_bytes(bytes([128] * 4))
    assert al.load(tmp_path / "m.bin")(1.75, -5.0) == -8


def published_drum(x, w, k):
    def kept(value):
        digits = f"{-value - 1 if value < 0 else value:b}"
        return int(digits if len(digits) <= k else digits[: k - 1] + "1" + "0" * len(digits[k:]), 2)

    return -kept(x) * kept(w) - 1 if (x < 0) != (w < 0) else kept(x) * kept(w)


def codes(bits, signed):
    low, high = (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)
    drawn = torch.randint(low, high + 1, (40,), generator=torch.Generator().manual_seed(bits))
    return torch.cat([torch.tensor([low, high, 0, 1, -signed]), drawn])


@pytest.mark.parametrize("operands", ["bits=8", "bits=10x6", "bits=16", "bits=16,signed=(no,yes)"])
def test_drum_can_negate_as_its_authors_do(operands, device):
    m = al.multiplier(f"drum:k=5,complement=ones,{operands}")
    x, w = map(codes, m.bits, m.signs)
    expected = [[published_drum(a, b, 5) for b in w.tolist()] for a in x.tolist()]
    assert m(x[:, None], w).tolist() == m.swapped()(w, x[:, None]).tolist() == expected
    dtype = torch.int8 if m.bits == (8, 8) else torch.int32
    columns = (each[:, None].to(device, dtype) for each in (x, w))
    assert al.functional.int_linear(*columns, m, out_dtype=torch.int64).tolist() == expected


def test_its_verilog_has_the_same_products(tmp_path):
    m = al.multiplier("drum:k=3,complement=ones,bits=6x5")
    m.save(tmp_path / "drum.v")
    assert al.load(tmp_path / "drum.v") == m


def test_a_wide_one_is_stored_without_its_source():
    m = al.multiplier("drum:k=6,complement=ones,bits=16")
    assert al.load(Path(__file__).parent / "data" / "ones_complement_drum_v2.npz") == m
    skipping = pickle.loads(pickle.dumps(m.skip_zeros()))
    assert (m(0, -5), skipping(0, -5), skipping(3, -5)) == (-1, 0, -13)


def test_the_complement_is_checked():
    assert al.multiplier("drum:complement=twos") == al.multiplier("drum")
    assert al.multiplier("drum:complement=ones,signed=no") == al.multiplier("drum:signed=no")
    with pytest.raises(ValueError, match="set it to twos or ones"):
        al.multiplier("drum:complement=nines")

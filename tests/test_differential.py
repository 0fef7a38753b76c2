"""Seeded random cases: every kernel against the reference. `--cases N` sets how many run."""

import functools
import random

import pytest
import torch
from plans import OLDER_GPU, TURING, limits, shifted_terms
from torch import nn

import approx_linear as al
from approx_linear import _C, reference
from approx_linear.formats.codes import code_range

SHARES = 10
FAMILIES = ["exact", "truncated", "perforated", "broken_array", "mitchell", "drum", "kulkarni"]


@functools.cache
def draw_multiplier(seed):
    """Cases share a pool of these, since factoring a table takes far longer than a case."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    signed = (draw.random() < 0.5, draw.random() < 0.5)
    bits = [draw.choice([8, 8, draw.randint(2, 8)]) for _ in range(2)]
    kind = seed % 7
    if kind == 6:
        bits = [draw.randint(9, 11), draw.randint(2, 9)][:: draw.choice([1, -1])]
        widths = [(draw.randint(1, 13), draw.randint(1, 13)) for _ in range(draw.randint(1, 8))]
        terms = [(1 << x, 1 << w, draw.randint(0, 27 - x - w)) for x, w in widths]
        table = shifted_terms(bits, terms, seed)
        for shape in draw.sample([(1 << bits[0], 1), (1 << bits[1],)], draw.randint(0, 2)):
            table += torch.randint(-(1 << 28), 1 << 28, shape)
        return al.Multiplier.from_table(table, signed)
    if kind <= 1:
        if kind == 1:
            bits = [draw.randint(9, 16), draw.randint(2, 16)][:: draw.choice([1, -1])]
        return al.multiplier(f"{draw.choice(FAMILIES)}:bits={bits[0]}x{bits[1]},signed={signed}")
    size = [1 << width for width in bits]
    if kind == 2:
        reach = 1 << draw.randint(1, 31)
        table = torch.randint(-reach, reach, size)
    elif kind == 3:
        exact = al.Multiplier.from_function(torch.mul, tuple(bits), signed).table()
        table = exact + draw.randint(1, 9) * torch.randint(-100, 100, size)
    else:
        terms = draw.randint(0, 10)
        table = torch.randint(-9, 10, (size[0], terms)) @ torch.randint(-9, 10, (terms, size[1]))
        if kind == 5:
            table += torch.randint(-999, 999, (size[0], 1)) + torch.randint(-999, 999, (size[1],))
    return al.Multiplier.from_table(table, signed)


class Residual(nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x) + x))


class Case:
    def __init__(self, seed, device):
        self.draw, self.device = random.Random(seed), device
        self.m = draw_multiplier(self.draw.randrange(7 + min(seed // 8, 190)))
        self.dtype = self.draw.choice([torch.float32, torch.float16, torch.bfloat16])
        torch.manual_seed(seed)

    def size(self, most):
        """Mostly small, and often next to a power of two, where tiles end."""
        size = int(most ** self.draw.random())
        if self.draw.random() < 0.4:
            size = (1 << size.bit_length() - 1) + self.draw.randint(-1, 1)
        return max(size, 1)

    def strided(self, tensor):
        """The same values, with the dimensions in any order, gaps between them and an offset."""
        tensor = tensor.to(self.device)
        if self.draw.random() < 0.5:
            return tensor
        strides, span = [0] * tensor.dim(), self.draw.choice([1, 1, 2])
        for dim in self.draw.sample(range(tensor.dim()), tensor.dim()):
            strides[dim] = span
            span = span * tensor.shape[dim] + self.draw.choice([0, 0, 3])
        offset = self.draw.choice([0, 1, 16])
        memory = tensor.new_ones(span + offset)
        return memory.as_strided(tensor.shape, strides, offset).copy_(tensor)

    def values(self, *shape):
        return self.strided((torch.randn(shape) + self.draw.uniform(-2, 2)).to(self.dtype))

    def codes(self, operand, *shape):
        least, greatest = code_range(self.m.bits[operand], self.m.signs[operand])
        byte = torch.int8 if self.m.signs[operand] else torch.uint8
        dtype = byte if max(self.m.bits) <= 8 else torch.int32
        return self.strided(torch.randint(least, greatest + 1, shape, dtype=dtype))

    def format(self, operand, rows):
        """Any format that the multiplier takes, with scales that are fitted or given."""
        bits, signed = self.m.bits[operand], self.m.signs[operand]
        if self.draw.random() < 0.3 and bits > 2:
            bits, signed = self.draw.randint(2, bits - 1), signed and self.draw.random() < 0.7
        name, kind = f"{'' if signed else 'u'}int{bits}", self.draw.random()
        if kind < 0.5:
            per = self.draw.choice(["tensor", "row"])
            return al.Format(name, asymmetric=self.draw.random() < 0.5, per=per)
        shape, (least, greatest) = [(), (rows,)][kind < 0.75], code_range(bits, signed)
        scale = (torch.rand(shape) + 0.5) * 4 / greatest
        return al.Format(name, scale=scale, zero_point=torch.randint(least, greatest + 1, shape))

    def arithmetic(self, rows, columns):
        if self.draw.random() < 0.5:
            return al.Arithmetic(self.m)
        formats = {"input_format": self.format(0, rows), "weight_format": self.format(1, columns)}
        return al.Arithmetic(self.m, **formats)

    def matrices(self):
        rows, columns = self.size(5000), self.size(300)
        return rows, columns, self.size(min(3000, 2 + 1_000_000 // (rows * columns)))

    def int_linear(self):
        rows, columns, depth = self.matrices()
        batch = self.draw.choice([(), (), (2,), (3, 1)]) if rows < 200 else ()
        x = self.codes(0, *batch, rows, depth)
        w = self.codes(1, *batch[: self.draw.choice([0, 2])], columns, depth)
        fits = max(self.m.bits) <= 8 and depth * int(self.m.table().abs().max()) < 2**31
        dtype = torch.int32 if fits else torch.int64
        run = functools.partial(al.functional.int_linear, x, w, self.m, out_dtype=dtype)
        return run, reference.int_linear(x, w, self.m).to(dtype)

    def linear(self):
        rows, columns, depth = self.matrices()
        x, w = self.values(rows, depth), self.values(columns, depth)
        bias = self.values(columns) if self.draw.random() < 0.7 else None
        if (a := self.arithmetic(rows, columns)).input_format is not None:
            run = functools.partial(al.functional.linear, x, w, bias, a)
            return run, reference.linear(x, w, bias, a)
        per_token, per_channel = self.draw.random() < 0.3, self.draw.random() < 0.7
        options = {"per_token": per_token, "per_channel": per_channel}
        ranges = reference.ranges(x, int(per_token)), reference.ranges(w, int(per_channel))
        run = functools.partial(al.functional.linear, x, w, bias, self.m, **options)
        return run, reference.linear(x, w, bias, self.m, *ranges)

    def conv2d(self):
        def pair(least, greatest):
            return self.draw.randint(least, greatest), self.draw.randint(least, greatest)

        groups = self.draw.choice([1, 1, 2, self.size(12)])
        inputs, outputs = (self.size(1 + 40 // groups) for _ in range(2))
        taps, stride, padding, dilation = pair(1, 4), pair(1, 3), pair(0, 2), pair(1, 2)
        reach = [(t - 1) * d + 1 - 2 * p for t, d, p in zip(taps, dilation, padding, strict=True)]
        x = self.values(
            self.size(4), groups * inputs, *(max(r, 1) + self.size(20) - 1 for r in reach)
        )
        w = self.values(groups * outputs, inputs, *taps)
        bias = self.values(groups * outputs) if self.draw.random() < 0.7 else None
        geometry = (stride, padding, dilation, groups)
        a = self.arithmetic(len(x), len(w))
        run = functools.partial(al.functional.conv2d, x, w, bias, *geometry, a)
        return run, reference.conv2d(x, w, bias, a, *geometry)

    def fused(self):
        """Two convolutions, of which the first has a whole tail and hands the second its codes."""
        if self.dtype is torch.float16:  # A noisy table would overflow it, which stops fusing.
            self.dtype = torch.bfloat16
        groups = self.draw.choice([1, 1, 2, 4])
        channels = groups * self.draw.choice([4 * self.size(40), self.size(40)])
        activation = self.draw.choice([nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU, nn.GELU])()
        taps, window = self.draw.choice([1, 3]), {"groups": groups}
        window["padding"] = (taps // 2, taps // 2)
        first = nn.Conv2d(channels, channels, taps, **window)
        net = Residual(first, activation, nn.Conv2d(channels, self.size(40), 1))
        x = self.values(self.size(3), channels, self.size(12), self.size(12))
        al.convert(net.to(self.device, self.dtype).requires_grad_(False), self.m)
        al.calibrate(net, [x], progress=False)

        def stated(layer, x, **rest):
            return reference.fused(x, layer.weight, layer.bias, self.m, layer.ranges, **rest)

        def run(kernel=None):
            for layer in net[0], net[2]:
                layer.kernel = kernel
            return al.fuse(net, x)(x)

        hidden = stated(net[0], x, residual=x, activation=activation, **window)
        hidden = hidden.to(self.dtype) if max(self.m.bits) > 8 else hidden  # It gets no codes.
        return run, stated(net[2], hidden).to(self.dtype)

    def caps(self):
        """Which of a kernel's plans runs, on what the device is said to be."""
        caps = {"plan_rank": self.draw.choice([0, 0, 1, 2, self.draw.randrange(30)])}
        if self.draw.random() < 0.3:
            caps |= OLDER_GPU
        if self.draw.random() < 0.1:
            caps["scratch_bytes"] = 1 << self.draw.randint(14, 20)
        return caps


@pytest.mark.parametrize("share", range(SHARES))
def test_random_cases(share, device, pytestconfig):
    for seed in range(share, max(pytestconfig.getoption("--cases"), SHARES), SHARES):
        case = Case(seed, device)
        kind = case.draw.choice([case.int_linear, case.linear, case.conv2d])
        run, expected = case.fused() if seed % 11 == 10 else kind()
        for kernel in al.kernels(case.m, device):
            with limits(**case.caps()):
                result = run(kernel=kernel)
            where = f"seed {seed}, {case.m}, {_C.last_choice().plan}"
            assert result.dtype == expected.dtype, where
            assert torch.equal(result, expected), where
            result.fill_(77)  # The next kernel may be given this memory.


@pytest.mark.gpu
def test_a_turing_gpu_runs_every_multiplier():
    for seed in range(28):
        case = Case(seed, torch.device("cuda", 0))
        run, expected = [case.int_linear, case.linear, case.conv2d, case.fused][seed % 4]()
        with limits(**TURING):
            assert torch.equal(run(), expected), seed
        assert _C.last_choice().plan.kernel in ("reduce", "direct", "tiled")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "arithmetic",
    [
        "lmul:format=e4m3",
        "float_truncated",
        "truncated; accumulator=saturate:bits=16",
    ],
)
def test_a_turing_gpu_runs_every_arithmetic(arithmetic):
    x, w = torch.randn(2, 300, 96, generator=torch.Generator().manual_seed(0))
    with limits(**TURING):
        found = al.functional.linear(x.cuda(), w.cuda(), None, arithmetic)
    assert _C.last_choice().plan.kernel not in ("factored", "panel")
    expected = al.functional.linear(x, w, None, arithmetic)
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-5, atol=1e-4)

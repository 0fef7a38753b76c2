"""The sections of models.py about attention and a language model, with a scale for each token."""

import copy
from functools import cache, partial

import torch
from checks import ROWS, check_close, check_layers
from comparison import Bench, Call
from report import Target
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import approx_linear as al

VOCABULARY = 1024  # The embedding multiplies nothing.


@torch.no_grad()
def attention(bench: Bench) -> list[Target]:
    heads, tokens, features = (2, 64, 16) if bench.is_toy else (32, 8192, 128)
    q, k, v = torch.randn(3, 1, heads, tokens, features, device=bench.device, dtype=torch.bfloat16)
    arithmetic = al.Arithmetic(bench.multiplier, per_token=True)
    theirs = partial(nn.functional.scaled_dot_product_attention, q, k, v, is_causal=True)
    ours = partial(
        al.functional.scaled_dot_product_attention, q, k, v, is_causal=True, multiplier=arithmetic
    )
    keys = torch.arange(tokens, device=bench.device)
    rows = keys[tokens // ROWS - 1 :: tokens // ROWS]
    head = (q[0, -1, rows], k[0, -1], v[0, -1])
    expected = al.reference.scaled_dot_product_attention(*head, arithmetic, keys <= rows[:, None])
    check_close("attention", ours()[0, -1, rows], expected, 0.02)
    ratio = bench.times("Attention, ms", ours, theirs)
    peak, _ = bench.mebibytes("Attention, MiB", ours, theirs)
    return [
        Target("Causal attention", ratio, "times bfloat16", 6, at_most=True),
        Target("Causal attention", peak, "MiB", 512, at_most=True),
    ]


@cache
def _llamas(bench: Bench) -> tuple[nn.Module, nn.Module]:
    """Ours, and the one in bfloat16."""
    from transformers import AutoModel, LlamaConfig

    width, hidden, layers, heads = (64, 96, 1, 4) if bench.is_toy else (4096, 14336, 8, 32)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        max_position_embeddings=32768,
    )
    with bench.device:
        model = AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    m = bench.multiplier
    ours = al.freeze(al.convert(copy.deepcopy(model), m, attention=m, per_token=True))
    check_layers(ours, _reader(ours, _text(bench, 64)))
    return ours, model


def _text(bench: Bench, tokens: int) -> Tensor:
    return torch.randint(VOCABULARY, (1, 32 if bench.is_toy else tokens), device=bench.device)


def _reader(model: nn.Module, text: Tensor) -> Call:
    return lambda: model(text, use_cache=False).last_hidden_state


def _decoder(model: nn.Module, prompt: Tensor) -> Call:
    _, past = model(prompt, use_cache=True).to_tuple()
    # By position, since the cache's keyword depends on the version of transformers.
    return lambda: model(prompt[:, -1:], None, None, past, use_cache=True).last_hidden_state


@torch.no_grad()
def prefill(bench: Bench) -> list[Target]:
    text = _text(bench, 8192)
    ratio = bench.times("Llama prefill, ms", *(_reader(model, text) for model in _llamas(bench)))
    return [Target("Llama, 8,192 tokens", ratio, "times bfloat16", 2.5, at_most=True)]


@torch.no_grad()
def decoding(bench: Bench) -> list[Target]:
    prompt = _text(bench, 512)
    ours, theirs = (_decoder(model, prompt) for model in _llamas(bench))
    # cuDNN's attention plans anew for every length, which would slow the baseline several times.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        ratio = bench.times("Llama decoding, ms", ours, theirs, 300)
    return [Target("Llama, decoding", ratio, "times bfloat16", 1.25, at_most=True)]


@torch.no_grad()
def memory(bench: Bench) -> list[Target]:
    text = _text(bench, 32768)
    ours, theirs = bench.mebibytes("Llama memory, MiB", *(_reader(m, text) for m in _llamas(bench)))
    ratio = ours / theirs if theirs else None
    return [Target("Llama, memory at 32,768 tokens", ratio, "times bfloat16", 1.5, at_most=True)]

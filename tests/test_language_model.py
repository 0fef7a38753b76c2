"""A pretrained Llama-style model with every product converted, and the example that runs it."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

import approx_linear as al

NAME = "HuggingFaceTB/SmolLM2-135M"
TEXT = (
    "The river rises in the hills to the north of the town, and it reaches the sea after about "
    "forty miles. In the spring, when the snow melts, the water often covers the fields on both "
    "sides. The farmers have learned to wait until May before they plant anything there, and most "
    "of them keep their animals on higher ground."
)


@pytest.fixture(scope="module")
def folder():
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.snapshot_download(NAME, allow_patterns=["*.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{NAME} cannot be downloaded: {type(error).__name__}")


@pytest.fixture
def example(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module("language_model")


def test_the_example_stays_causal_and_near_float(example, folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text(TEXT)
    options = ["--model", folder, "--device=cpu", "--multipliers=exact_int8", "--new-tokens=1"]
    prompt = "--prompt=One, two, three, four,"
    monkeypatch.setattr(
        sys, "argv", ["example", str(tmp_path / "text"), *options, prompt, "--formats"]
    )
    example.main()
    exact, quantised = (line.split(maxsplit=3) for line in capsys.readouterr().out.splitlines()[2:])
    assert exact[2:] == quantised[2:] == ["yes", "' five'"]
    assert exact[1] != quantised[1]
    assert float(quantised[1]) == pytest.approx(float(exact[1]), rel=0.05)


def test_the_example_runs_block_formats(example, folder, tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text(TEXT)
    options = ["--model", folder, "--device=cpu", "--tokens=12", "--new-tokens=1", "--formats=w4a8"]
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "text"), *options, "--multipliers"])
    converted, score = [], example.perplexity

    def perplexity(model, windows):
        converted.append(sum(isinstance(m, al.nn.ApproxModule) for m in model.modules()))
        return score(model, windows)

    monkeypatch.setattr(example, "perplexity", perplexity)
    example.main()
    assert converted == [0, 30 * 7, 30 * 7]  # Neither the output layer nor attention's products.
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[3:]]
    assert [(*row[:2], row[3]) for row in rows] == [
        ("w4a8", m, "yes") for m in ("exact", "drum:k=4")
    ]
    assert rows[0][2] != rows[1][2]


@torch.no_grad()
def test_later_tokens_change_no_bit_under_a_table_that_is_wrong_at_zero(example, folder):
    model = example.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    tokens = torch.tensor(example.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids[:12])
    wrong = al.Multiplier.from_function(lambda x, w: x * w + (w & 3))
    al.freeze(al.convert(model, "exact_int8", attention=wrong, per_token=True))
    for implementation in ("sdpa", "eager"):
        model.set_attn_implementation(implementation)
        assert example.is_causal(model, tokens)
    rows = al.coverage(model, tokens[None]).rows
    assert sum(row.multiplier == wrong.name for row in rows) == 2 * len(model.model.layers)

    al.convert(model, {}, attention=wrong, per_token=False)
    assert not example.is_causal(model, tokens)  # Ranges from the input span all its tokens.

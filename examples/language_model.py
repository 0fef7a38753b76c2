"""A language model under several multipliers and formats: its perplexity, and what it writes.

python examples/language_model.py book.txt --multipliers exact_int8 drum:k=6 mitchell
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

import approx_linear as al

MULTIPLIERS = ["exact_int8", "truncated:columns=3", "drum:k=6", "drum:k=4", "mitchell"]
# The formats of activations and weights, and an approximate multiplier that takes them.
FORMATS = {
    "w4a8": ("int8", "int4:block=128,asymmetric=true", "drum:k=4"),
    "mxfp4": ("mxfp4", "mxfp4", "float_mitchell"),
    "nvfp4": ("nvfp4", "nvfp4", "float_mitchell"),
}


def perplexity(model: Any, windows: list[Tensor]) -> float:
    """Of each window from its third token on.

    The first position is an attention sink, whose huge activations 8 bits cannot carry. Its own
    prediction would outweigh all other errors in a short window, and vanish in a long one.
    """
    losses = [
        cross_entropy(model(w[None]).logits[0, 1:-1], w[2:], reduction="none") for w in windows
    ]
    return torch.cat(losses).mean().exp().item()


def is_causal(model: Any, tokens: Tensor) -> bool:
    """Whether the first half's logits keep every bit when the second half changes."""
    half = len(tokens) // 2
    changed = torch.cat([tokens[:half], tokens[half:].flip(0)])
    return torch.equal(*(model(each[None]).logits[0, :half] for each in (tokens, changed)))


def continuation(model: Any, tokenizer: Any, prompt: str, tokens: int) -> str:
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    options = {"max_new_tokens": tokens, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    return tokenizer.decode(model.generate(**inputs, **options)[0, inputs.input_ids.shape[1] :])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--multipliers", nargs="*", default=MULTIPLIERS)
    parser.add_argument("--formats", nargs="*", default=list(FORMATS), choices=FORMATS)
    parser.add_argument("--tokens", type=int, default=512, help="how much of the text to score")
    parser.add_argument("--window", type=int, default=256, help="tokens in one forward pass")
    parser.add_argument("--prompt", default="A multiplier is a circuit that")
    parser.add_argument("--new-tokens", type=int, default=8, help="how many to generate")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.window < 3 or args.new_tokens < 1 or not args.prompt:
        parser.error("give a --window of 3 or more, --new-tokens of 1 or more, and a --prompt")
    arithmetics = {name: al.Arithmetic(name) for name in args.multipliers}

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = args.text.read_text(encoding="utf-8")
    tokens = tokenizer(text, truncation=True, max_length=args.tokens).input_ids
    if len(tokens) < 3:
        parser.error(f"{args.text} holds {len(tokens)} tokens; give a longer text")
    windows = [w for w in torch.tensor(tokens, device=args.device).split(args.window) if len(w) > 2]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.to(args.device).eval()

    def report(name: str) -> None:
        causal = "yes" if is_causal(model, windows[0][:32]) else "no"
        written = continuation(model, tokenizer, args.prompt, args.new_tokens)
        print(f"{name:<22}{perplexity(model, windows):12.2f}  {causal:<6}  {written!r}", flush=True)

    print(f"{len(tokens)} tokens of {args.text.name}")
    print(f"{'':<22}{'Perplexity':>12}  Causal  {args.prompt}")
    report("float")
    for name, a in arithmetics.items():
        # A few activations of a language model are huge, so each token gets ranges of its own. Then
        # nothing needs calibrating, and no token depends on a later one.
        al.freeze(al.convert(model, a, attention=a, per_token=True))
        report(name)

    # Published results on these formats leave the output layer and attention's products in float.
    al.convert(model, None)
    for name in args.formats:
        input_format, weight_format, approximate = FORMATS[name]
        for m in ("exact", approximate):
            a = al.Arithmetic(m, input_format=input_format, weight_format=weight_format)
            al.freeze(al.convert(model.base_model, a, per_token=True))
            report(f"{name} {m}")


if __name__ == "__main__":
    main()

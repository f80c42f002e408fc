"""An unmodified language model's logits against FP64, in FP32, TF32 and this library.

It needs transformers. Its argument is a model's name or folder. With none, it downloads distilgpt2
(350 MB) on first use.
"""

import sys

import torch
from _tf32 import DEVICE, TF32, tf32

import tsr_cutlass.torch

MODEL = "distilbert/distilgpt2"
TEXT = (  # the opening of Lincoln's Gettysburg Address
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, "
    "conceived in Liberty, and dedicated to the proposition that all men are created equal. Now we "
    "are engaged in a great civil war, testing whether that nation, or any nation so conceived and "
    "so dedicated, can long endure. We are met on a great battle-field of that war."
)


@torch.no_grad()
def main(source: str = MODEL) -> None:
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokens = AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids
        # A fused attention kernel would keep its two products out of reach.
        model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(
            source, attn_implementation="eager"
        )
    except (ImportError, OSError) as error:
        sys.exit(f"Cannot load {source}: {error}")
    model, tokens = model.to(DEVICE, torch.float32).eval(), tokens.to(DEVICE)

    logits = {"FP32": model(tokens).logits}
    with tf32():
        logits[TF32] = model(tokens).logits
    with tsr_cutlass.torch.intercept(tau=2e-3, report="module"):
        logits["tsr_cutlass, tau=2e-3"] = model(tokens).logits
    with tsr_cutlass.torch.intercept(tau=1e-5):
        logits["tsr_cutlass, tau=1e-5"] = model(tokens).logits
    exact = model.double()(tokens).logits

    print(f"\nRelative error of the logits of {tokens.numel()} tokens, against FP64, on {DEVICE}")
    for name, result in logits.items():
        print(f"  {name:30}{(result - exact).norm() / exact.norm():9.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:2])

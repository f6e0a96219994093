"""The speed and perplexity of distilgpt2 with its layers quantised.

Usage: python -m microtorch quantised_gpt2.py [int8 | int4]

It needs transformers. The text is the start of Python's own reference manual, which every installation has.
"""

import sys
import time
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from microtorch.quant import quantize_model

NAME, WINDOWS, LENGTH, NEW_TOKENS = "distilbert/distilgpt2", 8, 256, 32
SCHEMES = {
    "int8": {"dtype": "int8"},
    "int8, rounded inputs": {"dtype": "int8", "group_size": 64, "quantize_inputs": True},
    "int4": {"dtype": "int4", "group_size": 32},
    "int4, float32 head": {"dtype": "int4", "group_size": 32, "skip": ["lm_head"]},
}


@torch.no_grad()
def report(label: str, model: torch.nn.Module, windows: torch.Tensor) -> None:
    losses = [model(window[None], labels=window[None]).loss for window in windows]
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        model.generate(windows[:1, :8], min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, pad_token_id=0)
        seconds.append(time.perf_counter() - start)
    perplexity = torch.stack(losses).mean().exp()
    print(f"{label:24} {NEW_TOKENS / min(seconds):6.1f} tokens a second, perplexity {perplexity:.2f}", flush=True)


if __name__ == "__main__":
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split()[: WINDOWS * LENGTH])
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", verbose=False)["input_ids"]
    windows = tokens[0, : WINDOWS * LENGTH].view(WINDOWS, LENGTH)
    model = AutoModelForCausalLM.from_pretrained(NAME).eval()
    report("float32", model, windows)
    for label, scheme in SCHEMES.items():
        if label.startswith(tuple(sys.argv[1:]) or ""):
            report(label, quantize_model(model, transposed=[Conv1D], **scheme), windows)

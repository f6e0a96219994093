"""The latency of an imported transformer, Xenova/all-MiniLM-L6-v2, beside ONNX Runtime's."""

import sys
from importlib import import_module

import numpy as np
from harness import OURS, Case, Work, main
from huggingface_hub import hf_hub_download
from products import on


def encoder(file: str, batch: int, length: int) -> Case:
    def build(library: str) -> Work:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")
        ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        if library == OURS:
            prepared = import_module("microtorch.onnx.backend").prepare(path)
            return lambda: prepared.run(inputs)[0]
        session = import_module(library).InferenceSession(path)
        return lambda: session.run(None, inputs)[0]

    # One flipped rounding to 8 bits grows through six layers. A distance of 0.14 is a cosine of 0.99.
    return Case(f"{file}/{batch}x{length}", 1.1, on(build, "onnxruntime"), 0.14 if "quantized" in file else 1e-4)


if __name__ == "__main__":
    sys.exit(main([encoder(file, *shape) for file in ("model", "model_quantized") for shape in ((1, 16), (4, 128))]))

"""Turning the sources in kernels/ into machine code, with NVRTC.

CuPy's own route to NVRTC always adds `-ftz=true`, which would flush denormal numbers to zero.
"""

import struct
from collections.abc import Sequence
from functools import cache
from importlib import import_module, resources
from typing import Any

FILES = ("common", "maps", "reductions", "normalization", "sequences", "sliding", "moving", "sampling", "updates")
FLOAT_TYPES = {"float16": "Half", "bfloat16": "BFloat", "float32": "float", "float64": "double"}
THREADS, RANK = 256, 6  # as in common.cu


class Kernel:
    """One of the structs in kernels/: its C++ type, its fields in `struct`'s notation, and any source that it needs."""

    def __init__(self, type: str, fields: str, prelude: str = "") -> None:
        layout = struct.Struct(f"={fields}")
        self.type, self.prelude, self.size, self.pack = type, prelude, layout.size, layout.pack


kernel = cache(Kernel)


def source_of(kernels: Sequence[Kernel]) -> str:
    """A program in which the entry point `kernel_i` runs `kernels[i]`."""
    parts = [resources.files(__package__).joinpath("kernels", f"{name}.cu").read_text("utf-8") for name in FILES]
    for i, each in enumerate(kernels):
        parts.append(f"""
namespace scope_{i} {{
{each.prelude}
typedef {each.type} Job;
static_assert(sizeof(Job) == {each.size}, "Python packs other fields");
}}
extern "C" __global__ void __launch_bounds__(THREADS) kernel_{i}(const scope_{i}::Job job) {{ job.run(); }}
""")
    return "\n".join(parts)


def compile_for(capability: int, kernels: Sequence[Kernel]) -> bytes:
    """Code for a GPU of this compute capability (90 for 9.0): a binary, or PTX if the GPU is newer than NVRTC."""
    nvrtc = import_module("cuda.bindings.nvrtc")

    def call(function: Any, *arguments: Any) -> Any:
        status, *results = function(*arguments)
        if status:
            raise RuntimeError(f"{function.__name__} failed with {status.name}")
        return results[0] if results else None

    def fetch(what: str) -> bytes:
        buffer = bytearray(call(getattr(nvrtc, f"nvrtcGet{what}Size"), program))
        call(getattr(nvrtc, f"nvrtcGet{what}"), program, buffer)
        return bytes(buffer)

    known = call(nvrtc.nvrtcGetSupportedArchs)
    nearest = max((arch for arch in known if arch <= capability), default=None)
    if nearest is None:
        raise RuntimeError(f"this CUDA release does not support compute capability {capability / 10}; use an older one")
    target, product = ("sm", "CUBIN") if nearest == capability else ("compute", "PTX")
    # As on the CPU, nothing is fused unasked: a formula must take the same side of a kink on either device.
    options = [b"--std=c++17", b"--fmad=false", f"--gpu-architecture={target}_{nearest}".encode()]
    program = call(nvrtc.nvrtcCreateProgram, source_of(kernels).encode(), b"microtorch.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            raise RuntimeError(f"a CUDA kernel did not compile:\n{fetch('ProgramLog').decode()}")
        return fetch(product)
    finally:
        nvrtc.nvrtcDestroyProgram(program)

"""Writes the PTX files in this folder: small kernels, compiled by Triton for sm_80 and sm_90.

Triton's code generator is known to work on real GPUs, so if its kernels give the right answers on
the simulator, the simulator reads mma, wgmma, ldmatrix, cp.async, tensor copies and mbarriers as
the hardware does.

Needs `pip install triton==3.6.0`, and no GPU.
"""

import os
import re
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def matmul(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    depth: tl.tensor,
    width: tl.constexpr,
    step: tl.constexpr,
    a_by_rows: tl.constexpr,
    b_by_rows: tl.constexpr,
) -> None:
    """out = a b, for a [128, depth] and b [depth, 128], each stored by rows or by columns."""
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    columns = tl.program_id(1) * width + tl.arange(0, width)[None, :]
    sums = tl.zeros((64, width), tl.float32)
    for first in range(0, depth, step):
        k = first + tl.arange(0, step)
        left = tl.load(a + (rows * depth + k[None, :] if a_by_rows else k[None, :] * 128 + rows))
        right = tl.load(
            b + (k[:, None] * 128 + columns if b_by_rows else columns * depth + k[:, None])
        )
        sums = tl.dot(left, right, sums)
    tl.store(out + rows * 128 + columns, sums)


@triton.jit
def mapped_matmul(
    a: tl.tensor_descriptor, b: tl.tensor_descriptor, out: tl.tensor, depth: tl.tensor
) -> None:
    """out = a b', for a and b [128, depth], which the copy engine reads in boxes of 64 x 64."""
    row, column = tl.program_id(0) * 64, tl.program_id(1) * 64
    sums = tl.zeros((64, 64), tl.float32)
    for first in range(0, depth, 64):
        sums = tl.dot(a.load([row, first]), b.load([column, first]).T, sums)
    tl.store(out + (row + tl.arange(0, 64)[:, None]) * 128 + column + tl.arange(0, 64), sums)


@triton.jit
def attention(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor, length: tl.tensor
) -> None:
    """Causal attention for one head of 32. Weights are 2 to the power of an eighth of the score."""
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)
    dims = tl.arange(0, 32)
    query = tl.load(queries + rows[:, None] * 32 + dims[None, :])
    best = tl.full((64,), -1e30, tl.float32)
    total = tl.zeros((64,), tl.float32)
    sums = tl.zeros((64, 32), tl.float32)
    for first in range(0, length, 32):
        positions = first + tl.arange(0, 32)
        scores = tl.dot(query, tl.load(keys + positions[None, :] * 32 + dims[:, None])) * 0.125
        scores = tl.where(rows[:, None] >= positions[None, :], scores, -1e30)
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp2(scores - new_best[:, None])
        decay = tl.exp2(best - new_best)
        value = tl.load(values + positions[:, None] * 32 + dims[None, :])
        sums = tl.dot(weights.to(tl.float16), value, sums * decay[:, None])
        total = total * decay + tl.sum(weights, 1)
        best = new_best
    tl.store(out + rows[:, None] * 32 + dims[None, :], sums / total[:, None])


def write_ptx(
    name: str,
    kernel: triton.JITFunction,
    architecture: int,
    inputs: str = "*fp16",
    **constants: int,
) -> None:
    """Every kernel takes float16 inputs, a pointer to a float32 result, and a length."""
    names = [argument for argument in kernel.arg_names if argument not in constants]
    types = [inputs] * (len(names) - 2) + ["*fp32", "i32"]
    source = triton.compiler.ASTSource(
        kernel,
        dict(zip(names, types, strict=True)) | dict.fromkeys(constants, "constexpr"),
        constants,
        {
            (index,): [["tt.divisibility", 16]]
            for index, kind in enumerate(types)
            if "<" not in kind
        },
    )
    compiled = triton.compile(
        source,
        target=GPUTarget("cuda", architecture, 32),
        options={"num_warps": 4, "num_stages": 3},
    )
    lines = [
        re.sub(r"\s+", " ", line.split("//")[0]).strip() for line in compiled.asm["ptx"].split("\n")
    ]
    header = f"// Made by compile_triton.py. Dynamic shared bytes: {compiled.metadata.shared}"
    path = Path(__file__).with_name(f"{name}_sm{architecture}.ptx")
    path.write_text("\n".join([header, *filter(None, lines), ""]))


def main() -> None:
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    for architecture in (80, 90):
        write_ptx("attention", attention, architecture)
    write_ptx("mapped", mapped_matmul, 90, inputs="tensordesc<fp16[64,64]>")
    # The layouts and steps between them reach both transpositions and all three swizzles.
    for name, architectures, width, step, a_by_rows, b_by_rows in [
        ("rows_by_columns", (80, 90), 32, 64, True, False),
        ("rows_by_rows", (80, 90), 32, 16, True, True),
        ("columns_by_rows", (90,), 128, 32, False, True),
    ]:
        for architecture in architectures:
            write_ptx(
                name,
                matmul,
                architecture,
                width=width,
                step=step,
                a_by_rows=a_by_rows,
                b_by_rows=b_by_rows,
            )


if __name__ == "__main__":
    main()

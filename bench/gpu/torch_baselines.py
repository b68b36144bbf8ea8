"""Times the card's two ceilings, and PyTorch's matmuls on Llama-3.1-8B's shapes. None is vLLM."""

from collections.abc import Callable

import torch

SHAPES = [(6144, 4096), (4096, 4096), (28_672, 4096), (4096, 14_336)]  # outputs and inputs
TOKENS = [1, 8, 16, 32, 64, 256, 2048]
GROUP_SIZE = 128
# Each product reads another copy of its weight, so that none is found in the L2 cache.
NUM_COPIES = 16


def microseconds(work: Callable[[int], object]) -> float:
    """The median over replays of a graph that does the work on each copy."""
    work(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for copy in range(NUM_COPIES):
            work(copy)
    times = []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / NUM_COPIES)
    return float(sorted(times)[len(times) // 2])


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def print_ceilings() -> None:
    source, target = random(1 << 29), random(1 << 29)
    copied = microseconds(lambda _: torch.neg(source, out=target))
    print(f"Memory: {2 * source.nbytes / copied / 1e6:.2f} TB/s, read and written")
    square = random(8192, 8192)
    print(f"BF16: {2 * 8192**3 / microseconds(lambda _: square @ square) / 1e6:.0f} TFLOP/s")


def print_products(outputs: int, inputs: int) -> None:
    dense = [random(outputs, inputs) for _ in range(NUM_COPIES)]
    codes = torch.randint(256, (outputs, inputs // 2), device="cuda", dtype=torch.uint8)
    packed = [torch.ops.aten._convert_weight_to_int4pack(codes, 8) for _ in range(NUM_COPIES)]
    scales = random(inputs // GROUP_SIZE, outputs, 2)
    multiply = torch.ops.aten._weight_int4pack_mm

    def time_batch(tokens: int) -> None:
        x = random(tokens, inputs)
        bf16 = microseconds(lambda copy: x @ dense[copy].T)
        int4 = microseconds(lambda copy: multiply(x, packed[copy], GROUP_SIZE, scales))
        print(f"{outputs} x {inputs}, {tokens} tokens: cuBLAS {bf16:.1f} us, int4 {int4:.1f} us")

    for tokens in TOKENS:
        time_batch(tokens)


if __name__ == "__main__":
    print_ceilings()
    for shape in SHAPES:
        print_products(*shape)

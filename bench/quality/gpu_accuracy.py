"""Measures what a GPU's rounding costs a trained model, on few enough tokens for the simulator."""

import argparse
import sys
from pathlib import Path

from bench.quality.accuracy import MAX_KL, MAX_SHARE_OF_QUANTIZATION, prose_windows
from bench.quality.distributions import mean_kl
from bench.quality.scorer import Scorer

NUM_POSITIONS = 192


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", type=Path, help="the folder of the unquantized model")
    parser.add_argument("adapters", type=Path, nargs="*")
    parser.add_argument("--quantization", default="bitsandbytes", help="as for graft serve")
    parser.add_argument("--cache", type=Path, default=Path(".cache/accuracy"))
    arguments = parser.parse_args()
    model = arguments.original
    window = prose_windows(model, 5)[1][: NUM_POSITIONS + 1]
    plain, quantized = (
        Scorer([window], 2**31 - 1, arguments.cache, Path(sys.executable), method, True, None)
        for method in ("", arguments.quantization)
    )
    cost = mean_kl(plain.float32(model, None), quantized.float32(model, None))
    print(f"KL of quantization: {cost:.2g}")
    worst = 0.0
    for adapter in [None, *arguments.adapters]:
        kl = mean_kl(quantized.float32(model, adapter), quantized.fast(model, adapter))
        print(f"KL of the fast path, with the adapter {adapter}: {kl:.2g}", flush=True)
        worst = max(worst, kl)
    return int(worst >= min(MAX_KL, MAX_SHARE_OF_QUANTIZATION * cost))


if __name__ == "__main__":
    sys.exit(main())

"""Holds the simulator's tensor-core rounding to dot products that were recorded on real GPUs.

usage: check_recorded_sums.py LIBCUDA FOLDER

FOLDER is model_validation/ of github.com/north-numerical-computing/MATLAB-tensor-core. Each record
goes through mma.sync in the simulated driver, with and without GRAFT_SIM_EXACT. Needs numpy.
"""

import ctypes
import os
import sys
from pathlib import Path

import numpy as np

# The simulated card for each GPU on which sums were recorded.
CARDS = {
    "A100": "a100",
    "A2": "a10",
    "Ada": "l4",
    "L40S": "l4",
    "H100": "h100",
    "H200": "h100",
    "B200": "b200",
}

# A block takes a record of 68 bytes: 16 halves of a, 16 of b, and c, which it replaces by the sum.
# Every row of A is a and every column of B is b, so each lane gets the same sum.
PTX = """
.version 8.0
.target sm_80
.address_size 64
.entry dot(.param .u64 records) {
  .reg .b32 block, lane, a<2>, b<2>, c, d<4>;
  .reg .b64 record, pair;
  ld.param.u64 record, [records];
  mov.u32 block, %ctaid.x;
  mad.wide.u32 record, block, 68, record;
  mov.u32 lane, %tid.x;
  and.b32 lane, lane, 3;
  mad.wide.u32 pair, lane, 4, record;
  ld.global.b32 a0, [pair];
  ld.global.b32 a1, [pair+16];
  ld.global.b32 b0, [pair+32];
  ld.global.b32 b1, [pair+48];
  ld.global.b32 c, [record+64];
  mma.sync.aligned.m16n8k16.row.col.f32.TYPE.TYPE.f32
      {d0, d1, d2, d3}, {a0, a0, a1, a1}, {b0, b1}, {c, c, c, c};
  st.global.b32 [record+64], d0;
  ret;
}
"""


def read_words(path: Path, base: int) -> np.ndarray:
    rows = [line.split() for line in path.read_text().splitlines() if line.strip()]
    return np.array([[int(word, base) for word in row] for row in rows], np.uint32)


def read_halves(path: Path, kind: str) -> np.ndarray:
    """Returns pairs of halves. Records of 8 products are filled up with zeros."""
    words = read_words(path, 16)
    halves = np.zeros((len(words), 16), np.uint16)
    halves[:, : words.shape[1]] = (
        words >> 16 if kind == "bf16" else words.view(np.float32).astype(np.float16).view(np.uint16)
    )
    return halves.view(np.uint32)


def simulate(driver: ctypes.CDLL, records: np.ndarray, kind: str) -> np.ndarray:
    def call(name: str, *arguments: object) -> None:
        if result := getattr(driver, name)(*arguments):
            sys.exit(f"{name} failed with code {result}")

    context, module, kernel, address = (ctypes.c_void_p() for _ in range(4))
    records = records.copy()
    host, size = ctypes.c_void_p(records.ctypes.data), ctypes.c_size_t(records.nbytes)
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxPushCurrent_v2", context)
    ptx = PTX.replace("TYPE", kind.replace("fp", "f"))
    call("cuModuleLoadData", ctypes.byref(module), ptx.encode())
    call("cuModuleGetFunction", ctypes.byref(kernel), module, b"dot")
    call("cuMemAlloc_v2", ctypes.byref(address), size)
    call("cuMemcpyHtoD_v2", address, host, size)
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(address))
    call("cuLaunchKernel", kernel, len(records), 1, 1, 32, 1, 1, 0, None, arguments, None)
    call("cuMemcpyDtoH_v2", host, address, size)
    call("cuCtxPopCurrent_v2", None)
    call("cuDevicePrimaryCtxRelease_v2", 0)
    return records[:, -1]


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    driver = ctypes.CDLL(sys.argv[1])
    num_wrong = 0
    for gpu, card in CARDS.items():
        for kind in ("fp16", "bf16"):
            folder = Path(sys.argv[2], gpu, kind)
            a, b = (read_halves(folder / f"{name}_{gpu}_{kind}.txt", kind) for name in "ab")
            c, d = (read_words(folder / f"{name}_{gpu}_fp32.txt", 2) for name in "cd")
            matches = []
            for exact in ("1", "0"):
                os.environ.update(GRAFT_SIM_CARD=card, GRAFT_SIM_EXACT=exact)
                matches.append(int((simulate(driver, np.hstack([a, b, c]), kind) == d[:, 0]).sum()))
            print(
                f"{gpu} {kind}: {matches[0]} of {len(d)} match; a chain of FMAs gives {matches[1]}"
            )
            num_wrong += len(d) - matches[0]
    sys.exit(1 if num_wrong else 0)


if __name__ == "__main__":
    main()

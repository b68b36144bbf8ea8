#!/usr/bin/env bash
# Installs the library from the build folder $1, builds the C++ example against the installed copy
# alone, and compares what it generates with transformers' tokens.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cmake --install "$1" --prefix "$scratch/prefix" --component library
cp -r "$root/examples/cpp" "$scratch/example"
cmake -S "$scratch/example" -B "$scratch/build" -DCMAKE_PREFIX_PATH="$scratch/prefix"
cmake --build "$scratch/build"

cd "$root/tests/fixtures"
expected() {
  python3 -c 'import json, sys
cases = json.load(open("expected/llama.json"))["cases"]
print(*next(case for case in cases if case["adapter"] == "llama-r8")[sys.argv[1]])' "$1"
}
"$scratch/build/generate" models/llama "$(expected prompt)" adapters/llama-r8 | tee "$scratch/output"
grep -Fx "adapters/llama-r8: $(expected greedy)" "$scratch/output"

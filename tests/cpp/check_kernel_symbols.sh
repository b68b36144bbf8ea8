#!/usr/bin/env bash
# Fails if a kernel object defines a function outside its instruction set's namespace. The linker
# could pick that copy for everyone, and a CPU without the set would stop on its first instruction.
set -euo pipefail
(($# > 0))
if nm --demangle --defined-only --extern-only "$@" | grep -E ' [TW] ' |
  grep -Ev 'graft::cpu::(portable|avx2|skylake|avx512|avx512_bf16)::'; then
  exit 1
fi

#!/usr/bin/env bash
# Checks kernel objects for faults that would show only on another CPU.
# Usage: check_kernel_objects.sh NM OBJDUMP OBJECT...
set -euo pipefail
nm=$1 objdump=$2
shift 2

# Patterns for lines of the disassembly. AVX-512's encoding begins with the byte 62.
evex=$':\t62 '
declare -A needs=([avx_vnni]=vpdpbusd [avx512]=vpdpbusd [avx512_bf16]=vdpbf16ps [neon_dotprod]=sdot
  [amx_int8]=tdpbsud [amx_bf16]=tdpbf16ps [neon_i8mm]=usmmla)
declare -A lacks=([avx2]="$evex|vpdp" [avx_vnni]=$evex [skylake]='vpdp|vdpbf' [avx512]='vex\}|vdpbf'
  [amx_int8]='vex\}|dpbf' [amx_bf16]='vex\}|vdpbf' [neon_dotprod]=mmla)

fail() { echo "$*" >&2 && exit 1; }

sets=$(printf '%s\n' "$@" | sed -nE 's,.*/graft_kernels_(\w+)\.dir/.*,\1,p' | sort -u)
[[ $sets ]] || fail "No kernel objects were given."
for set in $sets; do
  mapfile -t objects < <(printf '%s\n' "$@" | grep -F "/graft_kernels_$set.dir/")
  # The linker could pick such a copy for everyone, and a CPU without the set would stop on it.
  symbols=$("$nm" --demangle --defined-only --extern-only "${objects[@]}")
  if grep -E ' [TW] ' <<<"$symbols" | grep -Fv "graft::cpu::$set::"; then
    fail "$set defines these functions outside its namespace."
  fi
  [[ ${needs[$set]:-}${lacks[$set]:-} ]] || continue
  code=$("$objdump" --disassemble --wide "${objects[@]}")
  if [[ ${lacks[$set]:-} ]] && grep -E -m 5 "${lacks[$set]}" <<<"$code"; then
    fail "$set has these instructions, which its CPUs lack."
  fi
  grep -Fq "${needs[$set]:-}" <<<"$code" || fail "$set does not use ${needs[$set]}."
done

#!/usr/bin/env bash
# Fails if code that can reach an output calls a function whose last bit depends on the C library.
# Drafts cannot, since the model verifies them.
# Usage: check_math_calls.sh SOURCE_FOLDER
set -euo pipefail

functions='exp|exp2|expm1|log|log2|log10|log1p|pow|cbrt|hypot|a?(sin|cos|tan)h?|atan2|erfc?'
if grep -rnE "std::($functions)f?\(" "$1" --exclude-dir={cuda,inspect,reference,speculation}; then
  echo "Use base/repeatable_math.h, so that every machine gives the same bits." >&2
  exit 1
fi

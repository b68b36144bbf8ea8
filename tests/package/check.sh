#!/usr/bin/env bash
# Installs graft as users do, from a wheel and from a git URL of the last commit, each into a fresh
# environment outside the checkout, and serves a model with adapters from each. The wheel gets
# the lowest versions that pyproject.toml allows.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export TMPDIR=$scratch CCACHE_BASEDIR=$scratch SKBUILD_BUILD_DIR=build/wheel
# ./run setup has built the kernels for every CPU and GPU, so one of each is enough here.
export CMAKE_ARGS="-DGRAFT_KERNELS=portable -DGRAFT_CUDA_ARCHITECTURES=80"
# pip keeps the wheel of a URL that names its commit and package, so graft is built once.
export PIP_CACHE_DIR=$scratch/pip-cache
url="git+file://$root@$(git -C "$root" rev-parse HEAD)#egg=graft"

use() {
  local environment=$1 source=$2
  python3 -m venv "$environment"
  "$environment/bin/pip" install -q --no-compile "$source" "${@:3}"
  "$environment/bin/python" -I "$root/tests/package/serve_installed.py"
}

use from-git "$url"
pip wheel -q --no-deps --wheel-dir wheels "$url"
sed -nE '/^dependencies/,/^]/s/^ +"([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' "$root/pyproject.toml" >lowest.txt
use from-wheel wheels/graft-*.whl --constraint lowest.txt
if ldd from-wheel/lib/python*/site-packages/graft/_core*.so | grep libfmt; then
  echo "The wheel needs a library that its users may lack." >&2
  exit 1
fi

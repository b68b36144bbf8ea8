#!/usr/bin/env bash
# Installs graft as users do, from a wheel and from a git URL of the last commit, each into a fresh
# environment outside the checkout, and serves a model with adapters from each.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
# The compiler then sees the relative paths that it sees in ./run setup, and ccache can answer.
export TMPDIR=$scratch CCACHE_BASEDIR=$scratch SKBUILD_BUILD_DIR=build/wheel

use() {
  local environment=$1 source=$2
  python3 -m venv "$environment"
  "$environment/bin/pip" install -q "$source"
  "$environment/bin/python" -I "$root/tests/package/serve_installed.py"
}

git clone -q "$root" source
pip wheel -q --no-deps --wheel-dir wheels ./source
use from-wheel wheels/graft-*.whl
use from-git "git+file://$root"

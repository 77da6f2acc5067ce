#!/usr/bin/env bash
# Installs conda-forge's llama.cpp into $1/llama.cpp, for tests/remote.
set -euo pipefail

prefix="$1/llama.cpp"
# Written last, so that an interrupted install is done again.
stamp="$prefix/.installed"
build="llama.cpp=9222=cpu*"

if [ "$(cat "$stamp" 2>/dev/null)" = "$build" ]; then
    exit 0
fi
if ! command -v micromamba >/dev/null; then
    echo "micromamba is missing, so llama-server was not installed and its tests will skip" >&2
    exit 0
fi
rm -rf "$prefix"
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$build"
echo "$build" >"$stamp"

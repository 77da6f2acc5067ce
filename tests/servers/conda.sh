#!/usr/bin/env bash
# Installs conda-forge's llama.cpp and Ollama, for the remote workers, and Mosquitto, for the MQTT fleet, into $1/NAME.
set -euo pipefail

for build in "llama.cpp=9222=cpu*" "ollama=0.24.0=cpu*" "mosquitto=2.0.20"; do
    name="${build%%=*}"
    prefix="$1/$name"
    stamp="$prefix/.installed"  # written last, so that an interrupted install is done again
    if [ "$(cat "$stamp" 2>/dev/null)" = "$build" ]; then
        continue
    fi
    if ! command -v micromamba >/dev/null; then
        echo "micromamba is missing, so $name was not installed; the tests that cannot find it will skip" >&2
        continue
    fi
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$build"
    echo "$build" >"$stamp"
done

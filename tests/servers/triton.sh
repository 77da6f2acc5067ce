#!/usr/bin/env bash
# Installs Triton Inference Server into $1/triton. It gets its own environment because it needs NumPy 1.
set -euo pipefail

version=0.7.0
venv="$1/triton"

[ -e "$venv/.installed-$version" ] && exit 0
"${PYTHON:-python3}" -m venv --clear "$venv"
"$venv/bin/pip" install --quiet "nvidia-pytriton==$version"
touch "$venv/.installed-$version"

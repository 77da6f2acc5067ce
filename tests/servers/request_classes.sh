#!/usr/bin/env bash
# Installs the Python files of vLLM and SGLang into $1/request-classes. Their servers need a GPU, but the classes that
# parse a request import anywhere, given our own environment and these few packages.
set -euo pipefail

servers="vllm==0.36.0 sglang==1.0.1"
needs="blake3 cachetools cbor2 cloudpickle msgspec openai-harmony orjson partial-json-parser py-cpuinfo pybase64 pyzmq uvloop"
target="$1/request-classes"
stamp="$target/.installed"  # written last, so that an interrupted install is done again

[ "$(cat "$stamp" 2>/dev/null)" = "$servers $needs" ] && exit 0
rm -rf "$target"
install=("${PYTHON:-python3}" -m pip install --quiet --no-deps --no-compile --only-binary :all: --target "$target")
"${install[@]}" --platform manylinux_2_28_x86_64 --platform manylinux_2_34_x86_64 --python-version 3.11 $servers
find "$target" -type f \( -name "*.so" -o -size +5M \) -delete
rm -rf "$target/bin"
"${install[@]}" $needs
echo "$servers $needs" >"$stamp"

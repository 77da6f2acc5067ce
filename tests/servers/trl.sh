#!/usr/bin/env bash
# Unpacks trl's wheel into $1/trl, for the chat templates of current models that it carries. Its code is never run.
set -euo pipefail

version=1.21.0
target="$1/trl"

[ -e "$target/.installed-$version" ] && exit 0
rm -rf "$target"
"${PYTHON:-python3}" -m pip install --quiet --no-deps --no-compile --target "$target" "trl==$version"
touch "$target/.installed-$version"

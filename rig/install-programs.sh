#!/usr/bin/env bash
# Installs engines from conda-forge. Usage: rig/install-programs.sh llama.cpp-9222 ollama-0.24.0 ...
set -euo pipefail

home=${GENCHECK_RIG:-$HOME/.cache/gencheck-dev}
command -v micromamba >/dev/null || { echo "micromamba is not installed; it is needed to install the engines." >&2; exit 2; }

for name in "$@"; do
    [ -d "$home/$name/bin" ] || micromamba create -q -y -p "$home/$name" -c conda-forge "${name%-*}=${name##*-}=cpu*"
done

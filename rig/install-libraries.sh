#!/usr/bin/env bash
# Installs the library engines that the long tests need, each in an environment of its own.
# Usage: rig/install-libraries.sh [transformers-4]...   (with no name, all of them)
set -euo pipefail

home=${GENCHECK_RIG:-$HOME/.cache/gencheck-dev}

# An old interpreter and an old release, whose prompt lookup runs past the end token.
install_transformers_4() {
    local folder=$home/transformers-4
    [ -x "$folder/bin/python" ] ||
        micromamba create -q -y -p "$folder" -c conda-forge python=3.10 pip 'pytorch-cpu=2.4.1' 'numpy<2'
    "$folder/bin/python" -m pip install -q transformers==4.43.4
}

[ $# -gt 0 ] || set -- transformers-4
for name in "$@"; do
    case $name in
    transformers-4) install_transformers_4 ;;
    *)
        echo "$name is not a library that this script installs; give transformers-4." >&2
        exit 2
        ;;
    esac
done

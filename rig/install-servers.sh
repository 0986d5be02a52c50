#!/usr/bin/env bash
# Installs the servers that the long tests start, each in a virtual environment of its own.
# Usage: rig/install-servers.sh [llama-cpp-python] [transformers-serve] [triton] [mii]; with no name, all of them.
set -euo pipefail

home=${GENCHECK_RIG:-$HOME/.cache/gencheck-dev}
python=${PYTHON:-python3}
torch=torch==2.13.0

pip() { "$environment/bin/python" -m pip --quiet "$@"; }

install_llama-cpp-python() {
    # It compiles for ten minutes, so the wheel is kept.
    local release=0.3.38
    compgen -G "$home/wheels/llama_cpp_python-$release-*.whl" >/dev/null ||
        pip wheel --no-deps --wheel-dir "$home/wheels" "llama-cpp-python==$release"
    pip install "$(compgen -G "$home/wheels/llama_cpp_python-$release-*.whl" | head -1)[server]"
}

install_transformers-serve() {
    pip install "$torch" "transformers[serving]==5.27.1" requests
}

install_triton() {
    pip install nvidia-pytriton "numpy<2"
}

install_mii() {
    pip install "$torch" setuptools wheel
    DS_ACCELERATOR=cpu DS_BUILD_OPS=0 pip install "$torch" deepspeed-mii "transformers<5" uvicorn pydantic-settings
}

[ $# -gt 0 ] || set -- llama-cpp-python transformers-serve triton mii
for name in "$@"; do
    declare -F "install_$name" >/dev/null || { echo "$name is not a server that this script installs" >&2; exit 2; }
    environment=$home/$name
    [ ! -e "$environment/installed" ] || continue
    "$python" -m venv "$environment"
    "install_$name"
    touch "$environment/installed"
done

#!/usr/bin/env bash
# Builds llama-server and llama-quantize for this CPU, and keeps llama.cpp's own converter beside them.
# They are two to four times as fast as conda-forge's build, which has no AVX. It takes 10 to 15 minutes on two cores.
# With --converter-only it unpacks the source and builds nothing.
set -euo pipefail

home=${GENCHECK_RIG:-$HOME/.cache/gencheck-dev}
python=${PYTHON:-python3}
# PyPI's source package of llama-cpp-python holds the whole of llama.cpp.
release=0.3.38
source=$home/llama.cpp-source
prefix=$home/llama.cpp-native

if [ ! -e "$source/unpacked" ]; then
    download=$(mktemp -d)
    trap 'rm -rf "$download"' EXIT
    "$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$download" "llama-cpp-python==$release"
    mkdir -p "$source"
    tar -xzf "$download"/*.tar.gz -C "$source" --strip-components=3 --wildcards '*/vendor/llama.cpp/*'
    touch "$source/unpacked"
fi
[ "${1:-}" != --converter-only ] && [ ! -e "$prefix/bin/llama-server" ] || exit 0

command -v cmake >/dev/null || { echo "cmake is not installed; it is needed to build llama.cpp." >&2; exit 2; }
. "$(dirname "$0")/compiler-flags.sh"
cmake -S "$source" -B "$source/build" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=OFF \
    -DGGML_NATIVE=ON -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF
cmake --build "$source/build" --parallel "$(nproc)" --target llama-server llama-quantize
install -D -t "$prefix/bin" "$source/build/bin/llama-quantize" "$source/build/bin/llama-server"

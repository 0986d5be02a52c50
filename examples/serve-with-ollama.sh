#!/bin/sh
# Serves one GGUF file or safetensors folder with Ollama, from a store of its own. For `gencheck conform`:
#   --launch 'examples/serve-with-ollama.sh {file} {port}'
set -eu

ollama=${OLLAMA:-ollama}
HOME=$(mktemp -d)
export HOME OLLAMA_MODELS="$HOME/models" OLLAMA_NO_CLOUD=1
trap 'rm -rf "$HOME"' EXIT
trap exit TERM INT
printf 'FROM "%s"\n%s\n' "$(realpath "$1")" "${MODELFILE:-}" >"$HOME/Modelfile"

# The import needs a server. It gets the next port, so that gencheck finds none until the model is there.
export OLLAMA_HOST="127.0.0.1:$(($2 + 1))"
"$ollama" serve &
until "$ollama" list >/dev/null 2>&1; do
    kill -0 $!
    sleep 0.1
done
"$ollama" create miniature -f "$HOME/Modelfile"
kill $!

OLLAMA_HOST="127.0.0.1:$2" "$ollama" serve &
wait $!

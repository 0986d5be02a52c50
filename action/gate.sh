#!/usr/bin/env bash
# The steps of the GitHub Action: the install, the gate, and the job summary. action.yml describes the inputs.
set -euo pipefail

source=$(cd "$(dirname "$0")/.." && pwd)
reports=${INPUT_REPORTS:-gencheck-reports}
if [ -n "${INPUT_BASELINE:-}" ]; then
    kind=light package=$source/light
    command=(run --baseline "$INPUT_BASELINE" --precision "${INPUT_PRECISION:?A baseline needs the input precision.}")
else
    kind=whole package=$source
    read -r -d '' -a models <<<"${INPUT_MODELS:-}" || true
    command=(conform ${models[@]+"${models[@]}"} ${INPUT_PREPARE:+--prepare "$INPUT_PREPARE"})
    command+=(${INPUT_PRECISION:+--precision "$INPUT_PRECISION"})
fi
environment=${RUNNER_TEMP:-$(mktemp -d)}/gencheck-$kind

if [ ! -x "$environment/bin/gencheck" ]; then
    "${PYTHON:-python3}" -m venv "$environment"
    "$environment/bin/python" -m pip install --quiet --no-compile "$package"
fi

mkdir -p "$reports"
# A mistyped input touches no file, and an earlier job's pass must not be uploaded.
rm -f "$reports"/gencheck.{json,xml,html,md} "$reports/server.log"
eval "arguments=(${INPUT_ARGUMENTS:-})"  # The workflow's own words, quoted as in a shell.
status=0
"$environment/bin/gencheck" "${command[@]}" --launch "$INPUT_LAUNCH" --launch-log "$reports/server.log" \
    ${INPUT_DEPTH:+--depth "$INPUT_DEPTH"} \
    --out "$reports/gencheck.json" --junit "$reports/gencheck.xml" --html "$reports/gencheck.html" \
    --markdown "$reports/gencheck.md" ${arguments[@]+"${arguments[@]}"} || status=$?
if [ -n "${INPUT_KNOWN:-}" ] && [ "$status" != 2 ]; then
    status=0
    "$environment/bin/gencheck" report "$INPUT_KNOWN" "$reports/gencheck.json" --strict || status=$?
fi

summary=${GITHUB_STEP_SUMMARY:-/dev/null}
cat "$reports/gencheck.md" >>"$summary" 2>/dev/null || echo "gencheck could not run; see the job's log." >>"$summary"
exit "$status"

#!/usr/bin/env bash
# The steps of the GitHub Action: the light install, the gate, and the job summary. action.yml describes the inputs.
set -euo pipefail

source=$(cd "$(dirname "$0")/.." && pwd)
environment=${RUNNER_TEMP:-$(mktemp -d)}/gencheck-light
reports=${INPUT_REPORTS:-gencheck-reports}

if [ ! -x "$environment/bin/gencheck" ]; then
    "${PYTHON:-python3}" -m venv "$environment"
    "$environment/bin/python" -m pip install --quiet --no-compile "$source/light"
fi

mkdir -p "$reports"
# A mistyped input touches no file, and an earlier job's pass must not be uploaded.
rm -f "$reports"/gencheck.{json,xml,html,md} "$reports/server.log"
eval "arguments=(${INPUT_ARGUMENTS:-})"  # The workflow's own words, quoted as in a shell.
status=0
"$environment/bin/gencheck" run --launch "$INPUT_LAUNCH" --launch-log "$reports/server.log" \
    --baseline "$INPUT_BASELINE" --precision "$INPUT_PRECISION" --depth "${INPUT_DEPTH:-standard}" \
    --out "$reports/gencheck.json" --junit "$reports/gencheck.xml" --html "$reports/gencheck.html" \
    --markdown "$reports/gencheck.md" ${arguments[@]+"${arguments[@]}"} || status=$?

summary=${GITHUB_STEP_SUMMARY:-/dev/null}
cat "$reports/gencheck.md" >>"$summary" 2>/dev/null || echo "gencheck could not run; see the job's log." >>"$summary"
exit "$status"

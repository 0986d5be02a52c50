name: gencheck
description: Launches an LLM inference engine, and checks what it generates against a recorded baseline.

inputs:
  launch:
    description: The command that starts the server. {port} stands for a free port.
    required: true
  baseline:
    description: The file that gencheck record wrote.
    required: true
  precision:
    description: "That of the engine's weights: 32, fp16, bf16, fp8, or 8 down to 2."
    required: true
  depth:
    description: quick, standard or deep.
    default: standard
  arguments:
    description: Further options of gencheck run, such as --strict.
    default: ""
  reports:
    description: The folder for the reports and the server's log.
    default: gencheck-reports

runs:
  using: composite
  steps:
    - shell: bash
      run: '"$GITHUB_ACTION_PATH/action/gate.sh"'
      env:
        INPUT_LAUNCH: ${{ inputs.launch }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_PRECISION: ${{ inputs.precision }}
        INPUT_DEPTH: ${{ inputs.depth }}
        INPUT_ARGUMENTS: ${{ inputs.arguments }}
        INPUT_REPORTS: ${{ inputs.reports }}

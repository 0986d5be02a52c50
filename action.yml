name: gencheck
description: Launches an LLM inference engine, and checks what it generates against a recorded baseline, or on miniatures.

inputs:
  launch:
    description: The command that starts the server. {port} stands for a free port.
    required: true
  baseline:
    description: The file that gencheck record wrote. Without one, gencheck conform checks the engine on miniatures.
    default: ""
  precision:
    description: "That of the engine's weights: 32, fp16, bf16, fp8, or 8 down to 2. A baseline needs it."
    default: ""
  prepare:
    description: For miniatures, the command that makes {file} from the folder {model}.
    default: ""
  models:
    description: For miniatures, the models, with spaces between. By default, one of each usual architecture.
    default: ""
  known:
    description: The run file of an earlier job. Only what is worse than in it then fails this one.
    default: ""
  depth:
    description: quick, standard or deep. By default standard, and quick for miniatures.
    default: ""
  arguments:
    description: Further options of gencheck run or conform, such as --strict.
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
        INPUT_PREPARE: ${{ inputs.prepare }}
        INPUT_MODELS: ${{ inputs.models }}
        INPUT_KNOWN: ${{ inputs.known }}
        INPUT_DEPTH: ${{ inputs.depth }}
        INPUT_ARGUMENTS: ${{ inputs.arguments }}
        INPUT_REPORTS: ${{ inputs.reports }}

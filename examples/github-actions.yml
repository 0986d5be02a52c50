# Checks an engine's output on every pull request. Copy it to .github/workflows/, and commit a baseline:
#   gencheck record --model HuggingFaceTB/SmolLM2-135M-Instruct --out tests/baseline.json
name: output
on: pull_request

jobs:
  gencheck:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/pip
          key: gencheck-pip
      - name: Install gencheck
        # Set the repository variable GENCHECK_SOURCE to a wheel, or to git+URL of your copy.
        run: pip install "${{ vars.GENCHECK_SOURCE }}"
      - name: Build the engine and fetch the model
        run: make llama-server model.gguf
      - name: Check its output
        run: >
          gencheck run --launch './llama-server -m model.gguf --port {port}' --launch-log server.log
          --baseline tests/baseline.json --junit gencheck.xml --html gencheck.html --markdown gencheck.md
      - if: failure() && hashFiles('gencheck.md') != ''
        run: cat gencheck.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gencheck
          path: |
            gencheck.*
            server.log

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
      - name: Install gencheck
        run: pip install "${{ vars.GENCHECK_SOURCE }}"  # A wheel, or git+URL of your copy.
      - name: Build the engine and fetch the model
        run: make llama-server model-Q8_0.gguf  # Your own steps.
      - name: Check the engine's output
        run: >
          gencheck run --launch './llama-server -m model-Q8_0.gguf --port {port}' --launch-log server.log
          --baseline tests/baseline.json --precision 8
          --junit gencheck.xml --html gencheck.html --markdown gencheck.md
      - if: always() && hashFiles('gencheck.md') != ''
        run: cat gencheck.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gencheck
          path: |
            gencheck.*
            server.log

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
      - name: Build the engine and fetch the model
        run: make llama-server model-Q8_0.gguf  # Your own steps.
      - uses: OWNER/gencheck@main  # Your copy of this repository.
        with:
          launch: ./llama-server -m model-Q8_0.gguf --port {port}
          baseline: tests/baseline.json
          precision: "8"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gencheck
          path: gencheck-reports

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# The release that the tests are run with. Where it is not to be had, the package's own range applies.
TORCH := torch==2.13.0

MARKS ?= not long and not slow
OF_THE_REFERENCE := $(addprefix tests/test_,$(addsuffix .py,reference architectures blocks checkpoints))

.PHONY: demo test lint engines test-engines test-floor bench bench-speed docs

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	-$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -e ".[dev,compressed-tensors]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/gencheck demo --html gencheck-demo.html

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 GENCHECK_RIG_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal \
		-m "$(MARKS)" $(PYTEST_FLAGS)

engines:
	rig/build-llama-cpp.sh
	rig/install-programs.sh $(addprefix llama.cpp-,9222 8646 6999 6441 6402 6191) $(addprefix ollama-0.,24.0 13.5 13.0 12.5 12.0)
	rig/install-environments.sh llama-cpp-python transformers-serve transformers-4 triton mii litellm vllm mlx-lm \
		mlx-lm-0.31.3 sglang

test-engines: $(INSTALLED) engines test-floor
	GENCHECK_REQUIRE_ENGINES=1 $(BIN)/pytest -m long

# The reference on the oldest torch and transformers that are allowed.
test-floor:
	rig/install-environments.sh floor
	OMP_NUM_THREADS=1 $${GENCHECK_RIG:-$$HOME/.cache/gencheck-dev}/floor/bin/python -m pytest -q --numprocesses auto \
		--maxprocesses 4 --dist worksteal -m "not long" $(OF_THE_REFERENCE)

bench: bench-speed
	rig/build-llama-cpp.sh
	rig/install-programs.sh $(addprefix llama.cpp-,9222 8646 7880 6999 6441 6402 6191) \
		$(addprefix ollama-0.,24.0 13.5 13.0 12.5 12.0)
	rig/install-environments.sh llama-cpp-python transformers-4 transformers-serve ctranslate2 onnxruntime-genai openvino \
		infer-check vllm mlx-lm $(addprefix mlx-lm-0.,31.3 28.3 22.0) light
	GENCHECK_RIG_THREADS=1 $(BIN)/python -m benchmarks.conformance
	for name in scoreboard causes no_reference large on_vllm images watch gate interfaces; do $(BIN)/python -m benchmarks.$$name || exit; done

bench-speed: $(INSTALLED)
	rig/install-programs.sh llama.cpp-9222
	GENCHECK_LLAMA_CPP=9222 $(BIN)/python -m benchmarks.speed

docs: $(INSTALLED)
	$(BIN)/python -m rig.generated_docs

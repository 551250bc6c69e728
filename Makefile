# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-fast test-gpu test-floor lint benchmark

demo: .venv/.with-hf
	$(BIN)/uwfmil demo

test: .venv/.with-test
	$(BIN)/pytest -n 2 --dist loadgroup -m "not gpu"

test-fast: .venv/.with-test
	$(BIN)/pytest -n 2 -m "not gpu and not slow"

test-gpu: .venv/.with-test
	UWFMIL_NO_SKIP=1 $(BIN)/pytest -m gpu

# The oldest torch that pyproject.toml admits. The pretend device needs a newer one.
test-floor: .venv-floor/.ready
	.venv-floor/bin/pytest -n 2 --dist loadgroup -m "not gpu and not pretend_gpu"

lint: .venv/.with-test .venv/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.with-benchmark
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

.venv-floor/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-floor
	.venv-floor/bin/pip install --quiet --editable ".[test]" "torch==2.6.*" "torchvision==0.21.*"
	touch $@

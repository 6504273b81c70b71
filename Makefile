# Each target sets up all that it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export DNNJIT_CACHE_DIR ?= $(CURDIR)/kernels_cache
# pip compiles nothing here, so the modules that are used must keep their bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow bench clean

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

test: $(VENV)/.test $(VENV)/bin/python-rocm7
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n auto $(PYTEST_FLAGS)

test-slow: $(VENV)/.bench $(VENV)/bin/python-rocm7
	$(BIN)/pytest -n auto -m slow $(PYTEST_FLAGS)

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.cpu
	$(BIN)/python -m benchmarks.rows
	$(BIN)/python -m benchmarks.attention
	$(BIN)/python -m benchmarks.transformer_speed
	$(BIN)/python -m benchmarks.onnx_speed
	$(BIN)/python -m benchmarks.quantised
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.first_call

clean:
	rm -rf $(VENV) build dist *.egg-info

# hiprtc exists only for x86-64. Elsewhere the demo and the tests say so and do the rest.
$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable '.[toolchain]'
	if [ "$$(uname -m)" = x86_64 ]; then $(BIN)/dnnjit toolchain install; fi
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(BIN)/pip install --quiet --no-compile --editable '.[test]'
	touch $@

# If this fails, the tests that need ROCm 7's compiler skip, and quote the log.
$(VENV)/bin/python-rocm7: | $(VENV)/.base
	.ci/rocm7 $(VENV) 2>$(VENV)/rocm7.log || cat $(VENV)/rocm7.log

$(VENV)/.bench: $(VENV)/.test
	$(BIN)/pip install --quiet --no-compile --editable '.[bench]'
	touch $@

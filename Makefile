PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
REFERENCE := .venv/reference/installed

.PHONY: run test lint bench bench-index bench-redis bench-tokenizers chaos soak wheel clean

run: $(INSTALLED)
	$(BIN)/kvindex demo

test: lint $(REFERENCE)
	$(BIN)/python -m harness.programs
	$(BIN)/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: bench-index bench-redis bench-tokenizers

bench-index: $(INSTALLED)
	$(BIN)/python -m bench.index

bench-redis: $(INSTALLED)
	$(BIN)/python -m bench.redis_store

bench-tokenizers: $(INSTALLED) $(REFERENCE)
	$(BIN)/python -m bench.tokenizers

chaos: $(INSTALLED)
	$(BIN)/python -m tests.simulation 10000

soak: $(INSTALLED)
	$(BIN)/python -m bench.scale
	$(BIN)/python -m bench.soak

wheel: $(INSTALLED)
	$(BIN)/python -m build

clean:
	rm -rf .venv build dist *.egg-info indexer/core/*.so

$(INSTALLED): pyproject.toml setup.py $(wildcard indexer/core/*.pyx indexer/core/*.pxi)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	rm -f indexer/core/*.so
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# transformers needs an older tokenizers, so it has an environment of its own. trl is there for its templates.
$(REFERENCE): Makefile | $(INSTALLED)
	$(PYTHON) -m venv .venv/reference
	.venv/reference/bin/pip install --quiet transformers==5.27.1 jinja2
	.venv/reference/bin/pip install --quiet --no-deps trl==1.20.0
	touch $@

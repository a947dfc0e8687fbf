PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: run test lint bench wheel clean

run: $(INSTALLED)
	$(BIN)/kvindex demo

test: lint
	$(BIN)/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m bench.index

wheel: $(INSTALLED)
	$(BIN)/python -m build

clean:
	rm -rf .venv build dist *.egg-info indexer/core/*.so

$(INSTALLED): pyproject.toml setup.py $(wildcard indexer/core/*.pyx indexer/core/*.pxi)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	rm -f indexer/core/*.so
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
FAST_NEEDS := .venv/fast-needs
REFERENCE := .venv/reference/installed
OLDEST := .venv/oldest/installed
FUZZ := .venv/fuzz
FUZZ_SITE := $(FUZZ)/lib/*/site-packages
FUZZ_TARGETS ?= ids events snapshots
FUZZ_SECONDS ?= 600
# Many tests only wait, so there are more workers than cores. Each file stays with one worker, which starts
# that file's servers once. The files that wait longest go first. Without cached bytecode, every worker and
# every child process would compile the source again.
WORKERS ?= 6
PYTEST = env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder
# llm-d needs Go 1.27.2. Any Go since 1.21 fetches the version named here, like a module.
GO_VERSION ?= go1.27.3
GO = GOTOOLCHAIN=$(GO_VERSION) CGO_ENABLED=0 "$$($(PYTHON) -m tests.support.programs go)" -C plugins/llm-d

.PHONY: run test test-fast test-needs lint fuzz bench bench-race bench-index bench-redis bench-tokenizers chaos soak wheel clean
.PHONY: overload bench-replay bench-recording plugin run-plugin test-plugin bench-plugin bench-picks

run: $(INSTALLED)
	$(BIN)/kvindex demo

test-fast: $(FAST_NEEDS)
	$(PYTEST) -m 'not slow' tests/integration tests/unit kvindex

# Go's build runs beside the downloads, but not beside pytest, whose services it would starve.
test:
	$(MAKE) --jobs=3 --output-sync=target --no-print-directory test-plugin lint test-needs
	$(PYTEST) tests/e2e tests/integration tests/unit kvindex

test-needs: $(FAST_NEEDS) $(REFERENCE) $(OLDEST)
	$(BIN)/python -m tests.support.programs
	$(BIN)/python -m tests.support.dynamo

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

plugin:
	$(GO) build -o $(CURDIR)/build/kvindex-epp ./cmd/kvindex-epp

run-plugin: plugin $(INSTALLED)
	$(BIN)/python -m tests.support.picker_demo

# The race detector needs cgo, and so a build of its own. Only the package with goroutines gets one.
test-plugin: plugin
	! "$$($(GO) env GOROOT)/bin/gofmt" -l plugins/llm-d 2>&1 | grep .
	$(GO) vet ./...
	$(GO) test -vet=off ./scorer
	$(subst CGO_ENABLED=0,CGO_ENABLED=1,$(GO)) test -vet=off -race ./kvindex

# Needs clang and its runtime (libclang-rt-dev). The sanitized core goes into a copy of the package.
# A preloaded libFuzzer silently ignores our mutator, unless the hook for it is preloaded too.
fuzz: $(FUZZ)/installed $(FUZZ)/compiled.so
	rm -rf $(FUZZ)/kvindex && cp -rL kvindex $(FUZZ) && rm -f $(FUZZ)/kvindex/indexer/core/*.so
	cp $(FUZZ)/compiled.so $(FUZZ)/kvindex/indexer/core
	for target in $(FUZZ_TARGETS); do \
		mkdir -p $(FUZZ)/corpus/$$target && \
		LD_PRELOAD="$$(echo $(FUZZ_SITE)/asan_with_fuzzer.so $(FUZZ_SITE)/atheris/custom_mutator.*.so)" \
		ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16 \
		PYTHONMALLOC=malloc PYTHONPATH=$(FUZZ):. KVINDEX_CORE=compiled \
		$(FUZZ)/bin/python -P -m tests.support.fuzz $$target $(FUZZ_SECONDS) \
			-artifact_prefix=$(FUZZ)/$$target- $(FUZZ)/corpus/$$target || exit; \
	done

bench: bench-race bench-index bench-replay bench-recording bench-redis bench-tokenizers bench-plugin bench-picks

bench-race: $(INSTALLED)
	$(BIN)/python -m bench.race --plot docs/race.svg

bench-index: $(INSTALLED)
	$(BIN)/python -m bench.index

bench-replay: $(INSTALLED)
	$(BIN)/python -m bench.replay

bench-recording: $(INSTALLED)
	$(BIN)/python -m bench.recording

bench-picks: $(INSTALLED)
	$(BIN)/python -m bench.picks $(TRACES)

bench-redis: $(INSTALLED)
	$(BIN)/python -m bench.redis_store

bench-tokenizers: $(INSTALLED) $(REFERENCE)
	$(BIN)/python -m bench.tokenizers

bench-plugin: plugin $(INSTALLED)
	$(GO) test -vet=off -c -o $(CURDIR)/build/scorer.test ./scorer
	$(BIN)/python -m bench.plugin

overload: $(INSTALLED)
	$(BIN)/python -m bench.overload

chaos: $(INSTALLED)
	$(BIN)/python -m tests.support.chaos 10000 300

soak: $(INSTALLED)
	$(BIN)/python -m bench.scale
	$(BIN)/python -m bench.soak

.PHONY: protos
protos: $(INSTALLED)
	for source in $$(find kvindex app tokenization -name '*.proto'); do \
		$(BIN)/python -m grpc_tools.protoc -I$$(dirname $$source) -o$${source%.proto}.binpb $$source || exit; \
	done

wheel: $(INSTALLED)
	$(BIN)/python -m build

clean:
	rm -rf .venv build dist *.egg-info indexer/core/*.so

$(INSTALLED): pyproject.toml setup.py $(wildcard indexer/core/*.pyx indexer/core/*.pxi)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	rm -f indexer/core/*.so
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(FAST_NEEDS): tests/support/texts.py | $(INSTALLED)
	$(BIN)/python -m tests.support.programs valkey-server openssl > /dev/null
	$(BIN)/python -m tests.support.texts
	touch $@

# The transformers that tests compare our ids with cannot share tokenizers 1.x. trl is there for its templates.
$(REFERENCE): Makefile
	$(PYTHON) -m venv .venv/reference
	.venv/reference/bin/pip install --quiet transformers==5.27.1 jinja2
	.venv/reference/bin/pip install --quiet --no-deps trl==1.20.0
	touch $@

# Each of our dependencies at its floor, for tests/e2e/test_packaging.py.
$(OLDEST): pyproject.toml Makefile
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile $$($(PYTHON) -m tests.support.floors) \
		grpcio-tools hypothesis psutil pytest pytest-timeout
	touch $@

$(FUZZ)/installed: pyproject.toml
	$(PYTHON) -m venv $(FUZZ)
	$(FUZZ)/bin/python -c 'import tomllib; \
		print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > $(FUZZ)/needs.txt
	$(FUZZ)/bin/pip install --quiet atheris Cython --requirement $(FUZZ)/needs.txt
	touch $@

$(FUZZ)/compiled.so: $(FUZZ)/installed $(wildcard indexer/core/*.pyx indexer/core/*.pxi)
	$(FUZZ)/bin/cython --module-name kvindex.indexer.core.compiled indexer/core/compiled.pyx -o $(FUZZ)/compiled.c
	clang -shared -fPIC -g -O1 -fno-strict-aliasing -fsanitize=address,fuzzer-no-link $(FUZZ)/compiled.c -o $@ \
		-I$$($(FUZZ)/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')

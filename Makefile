PYTHON ?= python3
BIN := .venv/bin
export VIRTUAL_ENV := $(CURDIR)/.venv

SETUP := .venv/installed
RUST := Cargo.toml $(wildcard rust/*.rs rust/python/*.rs)

.PHONY: demo demo-ui test test-live lint format bench spec soak coverage mutants mutation chaos fuzz packages

demo: $(SETUP)
	$(BIN)/python examples/refund_demo.py

demo-ui: $(SETUP)
	$(BIN)/python examples/console_demo.py --open

test: $(SETUP)
	$(BIN)/pytest -q -n auto --dist worksteal $(ARGS)

test-live: $(SETUP)
	$(BIN)/pytest -m live tests/live

spec: $(SETUP)
	nice $(BIN)/python -m checks.models

STEPS ?= 1000000
soak: $(SETUP)
	$(BIN)/python -m tests.simulation.soak $(STEPS)

KILLS ?= 1000
chaos: $(SETUP)
	$(BIN)/python -m tests.chaos.storm $(KILLS)

FUZZ_SECONDS ?= 600
fuzz: export PYO3_PYTHON := $(VIRTUAL_ENV)/bin/python
fuzz: $(SETUP)
	for target in validator encoder; do \
	  LD_LIBRARY_PATH=$$($(BIN)/python -c 'import sys; print(sys.base_prefix)')/lib \
	  cargo fuzz run --fuzz-dir rust/fuzz --sanitizer none $$target \
	    -- -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

packages: $(SETUP)
	$(BIN)/python -m tests.packages $(PYTHON)

mutants: $(SETUP)
	$(BIN)/python -m checks.mutants

SEED ?= 1
COUNT ?= 200
mutation: $(SETUP)
	$(BIN)/pip install -q --group mutation
	$(BIN)/python -m checks.mutation $(SEED) $(COUNT)

coverage: $(SETUP)
	$(BIN)/pytest -q -n auto tests/simulation -k 'seeded_storms or story or stories or edges' \
	  --cov=exagent.core --cov=exagent.runtime.ownership

lint: $(SETUP)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	cargo fmt --check
	cargo fmt --check --manifest-path rust/fuzz/Cargo.toml
	PYO3_PYTHON=$(VIRTUAL_ENV)/bin/python cargo clippy --all-targets --all-features -- -D warnings

format: $(SETUP)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	cargo fmt
	cargo fmt --manifest-path rust/fuzz/Cargo.toml

bench: $(SETUP)
	$(BIN)/pip install -q --group bench
	$(BIN)/python -m bench $(ONLY)

$(SETUP): pyproject.toml $(RUST)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q 'pip>=25.1'
	$(BIN)/pip install -q --group dev
	$(BIN)/maturin develop -q --release --extras anthropic,langchain,mcp,openai,openai-agents,otel,postgres,pydantic-ai,temporal,testing,web
	touch $@

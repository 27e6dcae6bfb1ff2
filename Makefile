PYTHON ?= python3
BIN := .venv/bin
export VIRTUAL_ENV := $(CURDIR)/.venv

SETUP := .venv/installed
RUST := Cargo.toml $(wildcard rust/*.rs rust/*/*.rs)

.PHONY: demo test test-live lint format bench spec soak mutants chaos

demo: $(SETUP)
	$(BIN)/python examples/refund_demo.py

test: $(SETUP)
	$(BIN)/pytest -q -n auto

test-live: $(SETUP)
	$(BIN)/pytest -m live tests/live

spec: $(SETUP)
	$(BIN)/python -m specs.check

STEPS ?= 1000000
soak: $(SETUP)
	$(BIN)/python -m tests.simulation.soak $(STEPS)

RUNS ?= 2000
chaos: $(SETUP)
	$(BIN)/python -m tests.chaos.storm $(RUNS)

mutants: $(SETUP)
	$(BIN)/python -m specs.mutants

lint: $(SETUP)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	cargo fmt --check
	PYO3_PYTHON=$(VIRTUAL_ENV)/bin/python cargo clippy --all-targets --all-features -- -D warnings

format: $(SETUP)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	cargo fmt

bench: $(SETUP)
	$(BIN)/pip install -q --group bench
	$(BIN)/pytest -q bench/micro.py --benchmark-columns=median,iqr,ops --benchmark-time-unit=us
	$(BIN)/python -m bench

$(SETUP): pyproject.toml $(RUST)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q 'pip>=25.1'
	$(BIN)/pip install -q --group dev
	$(BIN)/maturin develop -q --release --extras anthropic,mcp,openai,otel,postgres,temporal,testing
	touch $@

PYTHON ?= python3
VENV ?= .venv
BIN = $(abspath $(VENV))/bin
INSTALL = $(BIN)/python -m pip install --quiet
EXTRAS = beat,diagrams,http,live,otel,prometheus,rest

# A driver is installed only when a URL asks for it.
URLS = $(DATABASE_URL) $(BROKER_URL) $(STATEKIT_DATABASE_URL) $(STATEKIT_REDIS_URL)
DRIVERS = $(if $(filter postgres%,$(URLS)),$(VENV)/has-postgresql) \
          $(if $(filter mysql%,$(URLS)),$(VENV)/has-mysql) \
          $(if $(filter redis%,$(URLS)),$(VENV)/has-redis)

# Keeps pyright's wrapper from asking PyPI for a newer release.
export PYRIGHT_PYTHON_IGNORE_WARNINGS = 1

.PHONY: demo test lint docs bench

demo: $(VENV)/has-demo $(DRIVERS)
	@exec $(BIN)/python example_project/demo.py

test: $(VENV)/has-tests $(DRIVERS)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)
	cd example_project && $(BIN)/python -m pytest -q $(ARGS)

lint: $(VENV)/has-tests $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --config-file tests/typed/without_plugin.ini
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

docs: $(VENV)/has-lint
	$(BIN)/mkdocs build --strict --quiet

# The peers stay out of the project's own environment.
bench:
	$(MAKE) VENV=.venv-bench .venv-bench/has-peers
	.venv-bench/bin/python -m benchmarks $(ARGS)

$(VENV)/made:
	$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or later is needed. Try make PYTHON=python3.12." if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.1'
	@touch $@

$(VENV)/has-demo: $(VENV)/made pyproject.toml
	$(INSTALL) --editable '.[diagrams,rest]' --group demo
	@touch $@

$(VENV)/has-tests: $(VENV)/made pyproject.toml
	$(INSTALL) --editable '.[$(EXTRAS)]' --group test --group neighbours
	@touch $@

$(VENV)/has-peers: $(VENV)/made pyproject.toml benchmarks/requirements.txt
	$(INSTALL) --editable '.[diagrams,rest]' --requirement benchmarks/requirements.txt
	@touch $@

$(VENV)/has-%: $(VENV)/made pyproject.toml
	$(INSTALL) --group $*
	@touch $@

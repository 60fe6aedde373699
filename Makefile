# Needs only Python 3.11+ and make: each target installs what it uses into $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# With UV=uv, that program installs in place of pip.
PIP := $(if $(UV),"$(UV)" pip install --python "$(BIN)/python","$(BIN)/python" -m pip install)
INSTALL := $(PIP) --quiet
# More than there are cores, since many tests wait for a server or a time limit.
WORKERS ?= 4
# Each worker, and each process that a test starts, would compile the same files again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo chat unit test lint bench

demo: $(VENV)/.has-package
	"$(BIN)/python" cookbook/quickstart.py $(ARGS)
	"$(BIN)/python" cookbook/facts.py $(ARGS)

chat: $(VENV)/.has-group-chat
	"$(BIN)/python" -m cookbook.chat $(ARGS)

unit: $(VENV)/.has-group-test
	"$(BIN)/python" -m pytest unit_tests $(ARGS)

test: $(VENV)/.has-group-test
	"$(BIN)/python" -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

lint: $(VENV)/.has-group-lint
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

bench: $(VENV)/.has-group-bench
	"$(BIN)/python" -m benchmarks $(ARGS)

$(VENV)/.has-pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11+ is needed: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.1'
	@touch $@

$(VENV)/.has-package: pyproject.toml $(VENV)/.has-pip
	$(INSTALL) $(PIP_ARGS) --editable .
	@touch $@

$(VENV)/.has-group-%: pyproject.toml $(VENV)/.has-pip
	$(INSTALL) $(PIP_ARGS) --editable '.[ag-ui,cli,postgres,s3]' --group $*
	@touch $@

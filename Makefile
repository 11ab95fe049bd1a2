# Each target sets up what it needs. PYTHON names the interpreter for a new .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench redis

demo: .venv/.installed redis
	$(BIN)/tokenpace demo $(ARGS)

test: lint redis
	@scripts/need chromium
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=.typing $(BIN)/lint-imports
	@scripts/need luacheck
	$(BIN)/python scripts/lint_lua.py limiter calls tasks

bench: .venv/.installed-dev redis
	$(BIN)/python -m bench $(if $(TRACE),--trace "$(TRACE)") $(if $(TEXT),--text "$(TEXT)") $(ARGS)

redis:
	@scripts/need redis

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or newer is needed. Name one, as in: make PYTHON=python3.12" >&2; exit 1; }
	@PYTHON="$(PYTHON)" scripts/need venv
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[dev]"
	@touch $@ .venv/.installed

# The interpreter for .venv. By default, the version in .python-version is searched for.
PYTHON ?=
JOBS ?= 2
BIN := .venv/bin
INSTALLED := .venv/.installed-$(shell cat .python-version)
PIP_INSTALL := $(BIN)/python -m pip install --quiet --no-compile -c constraints.txt

# The tests start hundreds of processes, and each would compile raymt again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-quick test-slow lint format

setup: $(INSTALLED)

# torch goes first, so that nothing else picks another build of it.
# pip compiles on one core only. Some packages ship files for other Pythons, hence `|| true`.
$(INSTALLED): pyproject.toml constraints.txt
	@scripts/create-venv.sh "$(PYTHON)"
	$(PIP_INSTALL) torch
	$(PIP_INSTALL) -e '.[dev,export,import,s3,serve,visualize]'
	$(BIN)/python -m compileall -qq -j 0 .venv/lib 2>/dev/null || true
	touch $@

demo: setup
	$(BIN)/raymt demo --output runs/demo
	@echo "Run 'source .venv/bin/activate' first, to put raymt on your path."

test: lint test-quick

test-quick: setup
	$(BIN)/pytest -n $(JOBS)

test-slow: setup
	$(BIN)/pytest -n $(JOBS) -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

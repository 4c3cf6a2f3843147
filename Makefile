PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test lint docs benchmark

demo: $(INSTALLED)
	$(BIN)/halfmode demo --overwrite

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[test]"
	touch $@

benchmark: $(INSTALLED)
	$(BIN)/pip install --quiet caustics jax
	$(BIN)/pip install --quiet --no-deps jaxtronomy  # it pins an older lenstronomy, and works with ours
	$(BIN)/python benchmarks/peers.py
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/galaxies.py

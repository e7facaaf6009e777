PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint slow

demo: .venv/.installed
	rm -rf runs/demo
	$(BIN)/swarm-node local --peers 4 --dir runs/demo
	$(BIN)/swarm-node generate runs/demo/model --prompt "The value of "

test: .venv/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

slow: .venv/.installed-dev
	$(BIN)/pytest -m slow

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ .venv/.installed

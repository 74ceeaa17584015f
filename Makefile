PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: setup train test test-slow lint

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt \
		--editable '.[atomic,bids,nps,shards,tensorboard,dev]'
	touch $@

train: $(INSTALLED)
	$(BIN)/python train.py data_loader=rddac_force

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadscope -m 'not slow'

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow --timeout 1200

include $(wildcard make/*.mk)

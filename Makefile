PYTHON ?= python3
BIN := .venv/bin
UNPACKED := .venv/.unpacked
INSTALLED := .venv/.installed
EXTRAS := atomic,bids,export,hdf5,mdf,nps,serve,shards,table,tdms,tensorboard,tune,dev

.PHONY: setup train test test-slow lint bench bench-quality

setup: $(INSTALLED)

$(UNPACKED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt \
		--editable '.[$(EXTRAS)]'
	touch $@

# pip would compile on one core. A few vendored files are for other versions of Python.
$(INSTALLED): $(UNPACKED)
	$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib pytorch_src || true
	touch $@

train: $(INSTALLED)
	$(BIN)/python train.py data_loader=rddac_force

lint: $(UNPACKED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# mypy uses one core, so the packages are compiled beside it.
test:
	$(MAKE) --no-print-directory --jobs 2 lint setup
	$(BIN)/pytest --numprocesses 2 --dist loadscope -m 'not slow'

test-slow: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[mlflow]'
	$(BIN)/pytest -m slow --timeout 1200

# One after the other, since each needs the machine to itself.
bench:
	for name in $(basename $(notdir $(wildcard make/*.mk))); do \
		printf '\n## %s\n\n' $$name; $(MAKE) --silent bench-$$name || failed=1; \
	done; exit $${failed:-0}

# Scores on real data, beside the peers'. It trains for hours.
bench-quality:
	for name in $(basename $(notdir $(wildcard make/quality/*.mk))); do \
		printf '\n## %s\n\n' $$name; $(MAKE) --silent quality-$$name || failed=1; \
	done; exit $${failed:-0}

include $(wildcard make/*.mk make/checks/*.mk make/quality/*.mk)

PYTHON ?= python3
BIN := .venv/bin
UNPACKED := .venv/.unpacked
INSTALLED := .venv/.installed
EXTRAS := atomic,bids,export,hdf5,mdf,nps,serve,shards,table,tdms,tensorboard,tune,dev

# uv takes half of pip's time, but reads none of its settings, such as a mirror. So pip is the
# default, and chooses the build of PyTorch in any case.
INSTALLER ?= pip
install_with_pip = $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
install_with_uv = $(install_with_pip) --no-deps torch uv && \
	$(BIN)/uv pip install --quiet --no-cache --python $(BIN)/python --constraint constraints.txt

.PHONY: setup train docs test test-imports test-slow lint bench bench-quality

setup: $(INSTALLED)

$(UNPACKED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(install_with_$(INSTALLER)) --editable '.[$(EXTRAS)]'
	touch $@

# pip would compile on one core. A few vendored files are for other versions of Python.
$(INSTALLED): $(UNPACKED)
	$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib pytorch_src || true
	touch $@

train: $(INSTALLED)
	$(BIN)/python train.py data_loader=rddac_force

docs: $(UNPACKED)
	$(install_with_pip) --editable '.[docs]'
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs site
	@echo "The manual is at site/index.html"

lint: $(UNPACKED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Compiling every package takes longer than the tests lose by compiling what they import. mypy
# uses one core, so most of that is done beside it.
unexport PYTHONDONTWRITEBYTECODE
test:
	$(MAKE) --no-print-directory --jobs 2 lint test-imports
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow'

test-imports: $(UNPACKED)
	$(BIN)/python tests/preloaded.py

test-slow: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[docs,mlflow]'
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

# pybids is the oracle, in an environment of its own. The benchmark's peers are in the bids extra.
BIDS_ORACLE := .venv-oracle-bids

.PHONY: oracle-bids bench-bids

$(BIDS_ORACLE)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(BIDS_ORACLE)
	$(BIDS_ORACLE)/bin/python -m pip install --quiet --constraint constraints.txt \
		--editable '.[bids]' pybids==0.22.0 torch==2.13.0 hypothesis pytest pytest-timeout
	touch $@

oracle-bids: $(BIDS_ORACLE)/.installed
	$(BIDS_ORACLE)/bin/pytest tests/oracle/oracle_bids.py

bench-bids: $(INSTALLED)
	$(BIN)/python benchmarks/bids_augmentation.py || failed=1; \
	$(BIN)/python benchmarks/bids_windows.py $(ARGS) && exit $${failed:-0}

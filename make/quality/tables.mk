# LightGBM is the peer. It is kept apart, since it is no dependency.
TABLES_PEER ?= .venv-peer-tables

.PHONY: quality-tables

$(TABLES_PEER)/.installed: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(TABLES_PEER) \
		lightgbm==4.7.0 narwhals==2.31.0
	touch $@

quality-tables: $(TABLES_PEER)/.installed
	PYTHONPATH=$(TABLES_PEER) $(BIN)/python benchmarks/tables_quality.py $(ARGS)

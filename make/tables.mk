# The peer is a bare script on pandas and torch, which .venv has.
.PHONY: bench-tables

bench-tables: $(INSTALLED)
	$(BIN)/python benchmarks/tables.py $(ARGS)

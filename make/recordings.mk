.PHONY: bench-recordings

bench-recordings: $(INSTALLED)
	$(BIN)/python benchmarks/recordings.py $(ARGS)

.PHONY: bench-cache

bench-cache: $(INSTALLED)
	$(BIN)/python benchmarks/cache_upkeep.py $(ARGS)

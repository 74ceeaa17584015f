.PHONY: bench-series

bench-series: $(INSTALLED)
	$(BIN)/python benchmarks/series_growth.py

.PHONY: quality-bids

quality-bids: $(INSTALLED)
	$(BIN)/python benchmarks/bids_quality.py $(ARGS)

DRIFT_DATA ?= ../shared/data

.PHONY: quality-drift

quality-drift: $(INSTALLED)
	$(BIN)/python benchmarks/drift_quality.py $(DRIFT_DATA) $(ARGS)

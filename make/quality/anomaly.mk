ANOMALY_DATA ?= ../shared/data

.PHONY: quality-anomaly

quality-anomaly: $(INSTALLED)
	$(BIN)/python benchmarks/anomaly_quality.py $(ANOMALY_DATA) $(ARGS)

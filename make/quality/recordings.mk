RECORDINGS_DATA ?= ../shared/data

.PHONY: quality-recordings

quality-recordings: $(INSTALLED)
	$(BIN)/python benchmarks/recordings_quality.py $(RECORDINGS_DATA) $(ARGS)

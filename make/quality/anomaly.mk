# The UCR sets come with aeon, which series.mk installs apart.
SERIES_PEER ?= .venv-peer-series
SCREW_DATA ?= ../shared/data/screw

.PHONY: quality-anomaly

quality-anomaly: $(SERIES_PEER)/.installed
	$(BIN)/python benchmarks/anomaly_quality.py --screw $(SCREW_DATA) \
		--ucr $(SERIES_PEER)/aeon/datasets/data $(ARGS)

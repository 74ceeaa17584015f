# aeon has the peer and the UCR and UEA sets. It is kept apart, since it is no dependency.
SERIES_PEER ?= .venv-peer-series

.PHONY: quality-series

$(SERIES_PEER)/.installed: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(SERIES_PEER) \
		aeon==1.6.0 numba==0.68.1 llvmlite==0.50.0 deprecated==1.3.1 wrapt==2.5.2
	touch $@

quality-series: $(SERIES_PEER)/.installed
	PYTHONPATH=$(SERIES_PEER) $(BIN)/python benchmarks/series_quality.py $(ARGS)

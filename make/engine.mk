# Lightning's Trainer is a peer in one benchmark. It is kept apart, since it is no dependency.
ENGINE_PEER := .venv-peer-engine

.PHONY: bench-engine

$(ENGINE_PEER)/.installed: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(ENGINE_PEER) \
		lightning==2.6.6 torchmetrics==1.8.2
	touch $@

bench-engine: $(ENGINE_PEER)/.installed
	PYTHONPATH=$(ENGINE_PEER) $(BIN)/python benchmarks/engine.py $(ARGS)

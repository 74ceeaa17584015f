# The peer is an empty FastAPI app, which .venv has. It reads ../shared/data/screw.
.PHONY: bench-serve

bench-serve: $(INSTALLED)
	$(BIN)/python benchmarks/serving.py $(ARGS)

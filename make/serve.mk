# The peer is an empty FastAPI app, which .venv has. It reads ../shared/data/screw and housing.
.PHONY: bench-serve

bench-serve: $(INSTALLED)
	$(BIN)/python benchmarks/serving.py $(ARGS)

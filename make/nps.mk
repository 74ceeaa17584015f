# Upstream's code is no package. The oracles and the peer are scikit-learn and PyG, which .venv has.
.PHONY: oracle-nps bench-nps

oracle-nps: $(INSTALLED)
	$(BIN)/pytest tests/oracle/oracle_nps.py

bench-nps: $(INSTALLED)
	$(BIN)/python benchmarks/nps_speed.py $(ARGS)

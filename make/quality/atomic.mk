# mace-torch is the peer. It pins an old e3nn, so it lives in an environment of its own.
MACE := .venv-peer-mace

.PHONY: quality-atomic

$(MACE)/.installed:
	$(PYTHON) -m venv $(MACE)
	$(MACE)/bin/python -m pip install --quiet torch==2.13.0 mace-torch==0.3.17
	touch $@

quality-atomic: $(INSTALLED) $(MACE)/.installed
	$(BIN)/python benchmarks/atomic_quality.py --peer $(MACE)/bin/python $(ARGS)

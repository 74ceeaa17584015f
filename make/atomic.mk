# nvalchemi-toolkit is the oracle and the benchmark's peer. It lives in an environment of its own,
# without those of its dependencies that reading and writing data does not need.
ATOMIC_ORACLE := .venv-oracle-atomic

.PHONY: oracle-atomic bench-atomic

$(ATOMIC_ORACLE)/.installed: pyproject.toml
	$(PYTHON) -m venv $(ATOMIC_ORACLE)
	$(ATOMIC_ORACLE)/bin/python -m pip install --quiet --editable . torch==2.13.0 'numpy<2.4' ase \
		click dm-tree jaxtyping loguru periodictable==2.0.2 plotext plum-dispatch tensordict \
		vesin warp-lang zarr hypothesis pytest pytest-timeout
	$(ATOMIC_ORACLE)/bin/python -m pip install --quiet --no-deps nvalchemi-toolkit==0.2.0
	touch $@

oracle-atomic: $(ATOMIC_ORACLE)/.installed
	$(ATOMIC_ORACLE)/bin/pytest tests/oracle/oracle_atomic.py

bench-atomic: $(ATOMIC_ORACLE)/.installed
	$(ATOMIC_ORACLE)/bin/python benchmarks/atomic_reading.py $(ARGS)

# The rddac package is the oracle and the benchmark's peer. It lives in an environment of its own.
RDDAC_ORACLE := .venv-oracle-rddac

.PHONY: oracle-rddac bench-rddac

$(RDDAC_ORACLE)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(RDDAC_ORACLE)
	$(RDDAC_ORACLE)/bin/python -m pip install --quiet --constraint constraints.txt --editable . \
		'rddac[torch]==2.0.0' ddacs==3.2.3 torch==2.13.0 hypothesis pytest pytest-timeout
	touch $@

oracle-rddac: $(RDDAC_ORACLE)/.installed
	$(RDDAC_ORACLE)/bin/pytest tests/oracle/oracle_rddac.py

bench-rddac: $(RDDAC_ORACLE)/.installed
	$(RDDAC_ORACLE)/bin/python benchmarks/rddac_reading.py $(ARGS)

# The atdata package is the oracle and the benchmark's peer. It lives in an environment of its own,
# and needs Python 3.12: make oracle-shards SHARDS_PYTHON=/path/to/python3.12
SHARDS_PYTHON ?= python3.12
SHARDS_ORACLE := .venv-oracle-shards

.PHONY: oracle-shards bench-shards

$(SHARDS_ORACLE)/.installed: pyproject.toml constraints.txt
	$(SHARDS_PYTHON) -m venv $(SHARDS_ORACLE)
	$(SHARDS_ORACLE)/bin/python -m pip install --quiet --no-deps atdata==0.7.0b1
	$(SHARDS_ORACLE)/bin/python -m pip install --quiet --no-warn-conflicts \
		--constraint constraints.txt --editable '.[shards]' torch==2.13.0 fastparquet libipld ormsgpack \
		python-dotenv requests s3fs tqdm typer webdataset hypothesis pytest pytest-timeout
	touch $@

oracle-shards: $(SHARDS_ORACLE)/.installed
	$(SHARDS_ORACLE)/bin/pytest tests/oracle/oracle_shards.py

bench-shards: $(SHARDS_ORACLE)/.installed
	$(SHARDS_ORACLE)/bin/python benchmarks/shards_streaming.py $(ARGS)

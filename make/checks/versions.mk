# The tests on other versions, each in an environment of its own under ENVIRONMENTS.
ENVIRONMENTS ?= .venv-versions
TESTS ?= --numprocesses 2 --dist worksteal

.PHONY: test-lowest
.PRECIOUS: $(ENVIRONMENTS)/%/.installed

pip_install = $(@D)/bin/python -m pip install --quiet --no-compile --editable '.[$(EXTRAS)]'

# test-python-3.12 and test-python-3.13 take the newest version of every package. Python and
# PyTorch come from conda-forge, through micromamba: PyPI's PyTorch brings gigabytes of CUDA.
$(ENVIRONMENTS)/%/.installed:
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --override-channels \
		--channel conda-forge pip python=$* 'pytorch=*=cpu*'
	$(pip_install)
	touch $@

# Each `name>=version` of pyproject.toml becomes `name==version`. This PyTorch is PyPI's.
$(ENVIRONMENTS)/lowest/.installed:
	$(PYTHON) -m venv $(@D)
	grep -oE '"[a-z0-9-]+>=[0-9.]+' pyproject.toml | sed -e 's/"//; s/>=/==/' > $(@D)/lowest.txt
	$(pip_install) --constraint $(@D)/lowest.txt
	touch $@

test-python-%: $(ENVIRONMENTS)/%/.installed
	$(<D)/bin/python -m pip install --quiet --no-deps --editable .
	$(<D)/bin/python -m pytest -m 'not slow' $(TESTS)

test-lowest: test-python-lowest

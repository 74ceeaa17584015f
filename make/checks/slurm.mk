# A SLURM cluster of one node, unpacked from Debian's packages into a folder.
SLURM_NODE := .slurm-node

.PHONY: test-slurm slurm-start slurm-stop

test-slurm: $(INSTALLED)
	tests/slurm/node.sh $(SLURM_NODE) run $(BIN)/pytest tests/slurm --timeout 1200 $(ARGS)

slurm-start:
	tests/slurm/node.sh $(SLURM_NODE) start
	@echo "For sbatch and srun:  . $(SLURM_NODE)/env"

slurm-stop:
	tests/slurm/node.sh $(SLURM_NODE) stop

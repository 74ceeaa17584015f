# The energy of atomic structures, and forces as its gradient
module: datasets.atomic
type: EnergyAndForces
args: {}

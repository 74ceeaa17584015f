# The energy of atomic structures, and forces as its gradient
module: trainrig.tasks
type: EnergyAndForces
args: {}

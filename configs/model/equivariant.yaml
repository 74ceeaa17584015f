# An interatomic potential that sees angles
module: trainrig.models
type: EquivariantPotential
args: {}

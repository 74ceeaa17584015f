# A message-passing interatomic potential
module: trainrig.models
type: Potential
args: {}

# A message-passing interatomic potential
module: datasets.atomic
type: Potential
args: {}

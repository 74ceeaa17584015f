# Calorimeter hits -> clusters and trigger, beside DBSCAN
module: datasets.nps
type: ObjectCondensation
args: {}

# Calorimeter hits -> clusters and trigger, beside DBSCAN
module: trainrig.tasks
type: ObjectCondensation
args:
  # Overlapping showers get a low beta, and the paper's rule makes a low threshold safe.
  beta_thres: 0.1
  coward_scale: 2.0
  repul_scale: 2.0

# @package _global_
# RDDAC: force curve -> lubricant class, without the columns that give the class away
defaults:
  - override /data_loader: rddac_force
  - override /model@_global_.model: mlp
  - override /task@_global_.task: classification
  - override /scaling@_global_.scaling: standard

name: rddac_oil
data_loader:
  args:
    # Forces over depth: time, temperature and record length all tell the production run.
    inputs: [force]
    target: oil_type
scaling:
  force:
    type: StandardScaler
    args: {per_row: true}

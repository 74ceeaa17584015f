# GravNet with the heads of object condensation, for calorimeter hits
module: datasets.nps
type: HitGnnOcModel
args:
  oc_mlp_pos_out: 4
  oc_mlp_dropout: 0.0

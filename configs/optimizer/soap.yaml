# Adam in the eigenbasis of Shampoo's preconditioner: dearer steps, and far fewer
module: trainrig.optimizers
type: SOAP
args:
  lr: 4.0e-3

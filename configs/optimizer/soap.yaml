# Adam in the eigenbasis of Shampoo's preconditioner: dearer steps, and far fewer
module: trainrig.optimizers
type: SOAP
args:
  lr: 5.0e-3

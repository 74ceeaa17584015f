# TensorBoard event files in the run's logs/ folder
module: lightning_fabric.loggers
type: TensorBoardLogger
args: {}

# MONAI's 3-D UNet, for segmentation
module: trainrig.models
type: UNet
args: {}

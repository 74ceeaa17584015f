# MONAI's 3-D UNet, for segmentation
module: datasets.bids
type: UNet
args: {}

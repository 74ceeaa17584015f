# Label each voxel, sliding the loader's window over whole volumes
module: datasets.bids
type: Segmentation
args:
  window: ${data_loader.args.window}

# Label each voxel, sliding the loader's window over whole volumes
module: trainrig.tasks
type: Segmentation
args:
  window: ${data_loader.args.window}

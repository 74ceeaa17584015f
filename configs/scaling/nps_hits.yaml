# Fixed constants for calorimeter hits and their blocks
x: {module: datasets.nps, type: HitScaler}
pos:
  type: FixedScaler
  args: {offset: [15, 18], scale: [15, 18]}
target: {module: trainrig.scalers, type: Unscaled}

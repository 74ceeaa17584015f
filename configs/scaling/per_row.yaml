# Standard, with the target scaled at each of its rows
default: standard
target:
  type: StandardScaler
  args: {per_row: true}

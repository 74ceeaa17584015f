# A small network over the spectrum
module: spectrum
type: SpectrumNet
args:
  bands: 16

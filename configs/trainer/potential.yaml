# 60 epochs, with gradients clipped
epochs: 60
gradient_clip: 1.0

# 40 epochs, with gradients clipped
epochs: 40
gradient_clip: 1.0

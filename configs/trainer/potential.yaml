# 50 epochs, with gradients clipped
epochs: 50
gradient_clip: 1.0

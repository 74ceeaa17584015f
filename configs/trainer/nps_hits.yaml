# 20 epochs, with the gradient clipped
epochs: 20
gradient_clip: 1.0

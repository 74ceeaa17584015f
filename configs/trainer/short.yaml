# 20 epochs on one device
epochs: 20

# 100 epochs on one device
epochs: 100

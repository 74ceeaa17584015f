# 50 epochs on one thread, which is the fastest for small graphs
epochs: 50
threads: 1

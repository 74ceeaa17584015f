# Up to 300 epochs, stopping after 50 without improvement
epochs: 300
early_stopping: 50

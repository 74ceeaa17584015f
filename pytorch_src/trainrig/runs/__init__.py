"""What a training or an inference leaves on disk, and the account it gives of itself."""

"""The reading interface of `atdata`, as a face on the engine."""

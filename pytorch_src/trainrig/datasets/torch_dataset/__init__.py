"""A user's own map-style `torch.utils.data.Dataset`."""

from trainrig.datasets.torch_dataset.loader import TorchDatasetLoader

__all__ = ["TorchDatasetLoader"]

"""Lets `from datasets.nps import ...` work in a checkout, with `PYTHONPATH=pytorch_src`."""

from trainrig.datasets.nps import NCOLS, NROWS, NTIME, NPSDataLoader, NPSDataset, TorchGraphBatch

__all__ = ["NCOLS", "NROWS", "NTIME", "NPSDataLoader", "NPSDataset", "TorchGraphBatch"]

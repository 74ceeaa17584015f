"""A loader for a folder of text files, one per recording, named like `7_worn.txt`."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainrig import DamagedRecordError
from trainrig.data import Field, Loader, Record, Source


class Recordings(Source):
    def __init__(self, folder: Path) -> None:
        self.location = folder
        self.paths = sorted(folder.glob("*.txt"))
        self.synthetic = (folder / "SYNTHETIC").exists()
        self.ids = np.array([path.stem.split("_")[0] for path in self.paths])
        self.columns = {"state": np.array([path.stem.split("_")[-1] for path in self.paths])}
        self.fields = {
            "shake": Field("shake", shape=(None, 2), level="row", channels=("x", "y"), units=("g",))
        }

    def read(self, index: int, names: Collection[str]) -> Record:
        try:
            return {"shake": np.loadtxt(self.paths[index], ndmin=2)}
        except ValueError as error:
            raise DamagedRecordError(str(error)) from error

    def stamps(self, indices: Sequence[int]) -> list[object]:
        return [self.paths[index].stat().st_mtime_ns for index in indices]


class RecordingsLoader(Loader):
    def __init__(self, data_dir: str, **options: Any) -> None:
        super().__init__(Recordings(Path(data_dir).resolve()), **options)

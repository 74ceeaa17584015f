"""What the harness adds to an epoch, and what whole commands take. The data is synthetic.

Each contender trains the `rddac_force` model at batch 64 with the same optimizer, and finds the
validation loss after each epoch. All have the same number of threads. The harness also does
all else that it does in a run: metrics in kN, the best weights, the schedule and `metrics.jsonl`.
Its checkpoint, once a minute, is left out.
"""

import argparse
import copy
import logging
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import lightning
import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from measure import describe_machine, duration, median_seconds
from trainrig.compute import hardware
from trainrig.compute.ranks import Ranks
from trainrig.config.compose import compose_training
from trainrig.config.overrides import parse_overrides
from trainrig.config.schema import TrainConfig
from trainrig.data import Loader
from trainrig.datasets.rddac.demo import write_demo
from trainrig.predictor import Predictor
from trainrig.runs.folder import Folder
from trainrig.training import preparation
from trainrig.training.fit import new_predictor
from trainrig.training.logs import logging_to
from trainrig.training.loop import Loop
from trainrig.training.optimizer import Monitor

ROOT = Path(__file__).parents[1]
BATCH = 64
Pairs = tuple[Tensor, Tensor]
Turn = Callable[[], None]


@contextmanager
def harness(
    config: TrainConfig, predictor: Predictor, loader: Loader, folder: Path, epochs: int
) -> Iterator[Turn]:
    """One run, of which each turn trains `epochs` more."""
    loop, run = (
        Loop(config, copy.deepcopy(predictor), loader, Ranks(), Monitor("val/loss")),
        Folder(folder),
    )
    folder.mkdir()

    def turn() -> None:
        hardware.use_deterministic_kernels(True)
        for _ in range(epochs):
            loop.run_epoch(save=lambda: None)
        torch.use_deterministic_algorithms(False)

    with logging_to(run, loop, None) as reporter:
        loop.start(folder, reporter)
        yield turn


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=1e-2, fused=True)


def bare(model: nn.Module, training: Pairs, validation: Pairs, epochs: int) -> Turn:
    optimizer, (x, y) = optimizer_for(model), training

    def turn() -> None:
        for _ in range(epochs):
            model.train()
            for rows in torch.randperm(len(x)).split(BATCH):
                optimizer.zero_grad()
                mse_loss(model(x[rows]), y[rows]).backward()
                optimizer.step()
            model.eval()
            with torch.no_grad():
                batches = zip(*(values.split(BATCH) for values in validation), strict=True)
                sum(mse_loss(model(inputs), target).item() for inputs, target in batches)

    return turn


class Batches:
    """Whole batches by one lookup each, which is quicker than a DataLoader."""

    def __init__(self, pairs: Pairs) -> None:
        self.x, self.y = pairs

    def __len__(self) -> int:
        return -(-len(self.x) // BATCH)

    def __iter__(self) -> object:
        return ((self.x[rows], self.y[rows]) for rows in torch.randperm(len(self.x)).split(BATCH))


class Module(lightning.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: Pairs) -> Tensor:
        return mse_loss(self.model(batch[0]), batch[1])

    def validation_step(self, batch: Pairs) -> Tensor:
        return self.training_step(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return optimizer_for(self.model)


def lightning_trainer(model: nn.Module, training: Pairs, validation: Pairs, epochs: int) -> Turn:
    def turn() -> None:
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, barebones=True)
        trainer.fit(Module(model), Batches(training), Batches(validation))

    return turn


def scaled(predictor: Predictor, loader: Loader, split: str) -> Pairs:
    batch = next(loader.batches([loader.splits[split]]))
    return predictor.scaling.model_inputs(batch)[0], predictor.scaling.scale(
        "force", batch
    ).flatten(1)


def time_epochs(data: Path, scratch: Path, repeats: int, threads: int) -> None:
    endless = ["trainer.early_stopping=null", "trainer.epochs=1000000"]
    typed = [f"data_loader.args.data_dir={data}", *endless]
    settings = compose_training(None, parse_overrides(typed)).settings()
    config, opened = preparation.open_loader(preparation.completed(TrainConfig.parse(settings)))
    loader = preparation.split(config, opened)
    predictor = new_predictor(config, loader)
    tensors = scaled(predictor, loader, "train"), scaled(predictor, loader, "val")
    epochs = max(2, 200 // len(loader))
    peers = {"bare": bare, "lightning": lightning_trainer}
    contenders = {
        name: peer(copy.deepcopy(predictor.model), *tensors, epochs) for name, peer in peers.items()
    }
    torch.set_num_threads(threads)
    with harness(config, predictor, loader, scratch / f"{data.name} on {threads}", epochs) as ours:
        seconds = median_seconds(contenders | {"trainrig": ours}, repeats)
    ratios = [f"{seconds[name] / seconds['bare']:.2f}x" for name in ("trainrig", "lightning")]
    cells = [f"{len(loader.source):,}", str(threads), duration(seconds["bare"] / epochs), *ratios]
    print(f"| {' | '.join(cells)} |", flush=True)


def time_commands(data: dict[int, Path], scratch: Path, repeats: int) -> None:
    """Time whole processes. The turn that warms up fills the cache."""

    def python(*arguments: object) -> Turn:
        command = [sys.executable, *map(str, arguments)]
        return lambda: subprocess.run(command, cwd=scratch, check=True, capture_output=True)

    train = ROOT / "train.py", "data_loader=rddac_force", "trainer.epochs=1"
    python(*train, f"data_loader.args.data_dir={data[18]}", "report=false", "run_dir=run")()
    commands = {
        ("infer.py on 18 records, no report", "2x"): python(
            ROOT / "infer.py", "run=run", "split=all", "report=false"
        ),
        ("train.py, one epoch on 9,000 records, with the report", "10 s"): python(
            *train, f"data_loader.args.data_dir={data[9000]}"
        ),
    }
    print("\n| Command | Time | Against `import torch` | Target |\n|---|---|---|---|")
    for (name, target), command in commands.items():
        contenders = {"ours": command, "torch": python("-c", "import torch")}
        ours, peer = median_seconds(contenders, repeats).values()
        print(f"| {name} | {duration(ours)} | {ours / peer:.2f}x | {target} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="a folder in which to keep the data for next time"
    )
    parser.add_argument("--only", choices=["epoch", "commands"])
    parser.add_argument("--repeats", type=int, default=15)
    given = parser.parse_args()
    logging.disable(logging.INFO)  # Lightning describes its settings at each turn.
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        data = {size: (given.data or scratch).resolve() / str(size) for size in (18, 720, 9000)}
        for size, path in data.items():
            if not (path / "SYNTHETIC.txt").exists():
                write_demo(path, size)
        print(describe_machine("torch", "lightning"), end="\n\n")
        print("| Records | Threads | Bare epoch | trainrig (target: 1.15x) | Lightning's Trainer |")
        print("|---|---|---|---|---|")
        for size in (9000, 720) if given.only != "commands" else ():
            for threads in (1, 2):
                time_epochs(data[size], scratch, given.repeats, threads)
        if given.only != "epoch":
            time_commands(data, scratch, given.repeats)


if __name__ == "__main__":
    main()

"""Train a model.

train.py data=parts.csv target=grade
train.py data=curves/ 'normal={result:OK}'
train.py data_loader=rddac_force data=PATH
train.py -c experiment.yaml optimizer.args.lr=3e-4
train.py -m optimizer.args.lr=1e-3,1e-2 seed=0,1,2
train.py resume=RUN [trainer.epochs=N]
train.py init_from=RUN data=PATH [feedback=FILE]

With data=, the loader, the id, the task and the model follow from the data, unless they are named.
"""

from collections.abc import Sequence

from trainrig.cli.arguments import PresetParser
from trainrig.config.overrides import parse_overrides
from trainrig.terminal import command_to_type, is_log_shown, log
from trainrig.training.launch import launch


def main(arguments: Sequence[str]) -> int:
    parser = PresetParser("train", __doc__)
    parser.take_settings()
    parser.add_argument(
        "-m",
        "--multirun",
        action="store_true",
        help="train with each combination of a,b,... values",
    )
    parser.add_argument("--lr", "--learning_rate", help="short for optimizer.args.lr=LR")
    parser.add_argument("--bs", "--batch_size", help="short for data_loader.args.batch_size=BS")
    given = parser.parse_intermixed_args(arguments)
    flags = {"optimizer.args.lr": given.lr, "data_loader.args.batch_size": given.bs}
    typed = [*given.overrides, *(f"{key}={value}" for key, value in flags.items() if value)]
    overrides = parse_overrides(typed, sweep=given.multirun)
    if given.multirun:
        from trainrig.cli.sweep import sweep

        return sweep(given.config, overrides)
    run = launch(given.config, overrides)
    if is_log_shown():
        log.info(f"Next: {command_to_type('infer', *run.as_argument('run'))}")
    return 0

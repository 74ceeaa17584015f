"""Apply a trained model.

  infer.py run=RUN                       to the run's test records
  infer.py run=RUN data=PATH             to all records of other data, judging it for drift
  infer.py run=RUN feedback=FILE         scored by what the records turned out to be
  infer.py run=RUN split=val out=DIR     split is train, val, test or all
  infer.py run=SWEEP                     the sweep's runs as one ensemble

RUN is a run's folder, or its model/. Also: report=false, trust=true, trainer.devices=N,
trainer.accelerator=cpu, and any data_loader.args.KEY=VALUE that training has not settled.
"""

from collections.abc import Sequence

from trainrig.cli.arguments import Parser
from trainrig.config.compose import compose_inference
from trainrig.config.overrides import parse_overrides
from trainrig.config.schema import InferConfig
from trainrig.lazy import importing_torch


def main(arguments: Sequence[str]) -> int:
    parser = Parser("infer", __doc__)
    parser.take_settings()
    parser.add_argument("-m", "--model", metavar="RUN", help="the same as run=RUN")
    given = parser.parse_intermixed_args(arguments)
    typed = [*given.overrides, *([f"run={given.model}"] if given.model else [])]
    composition = compose_inference(given.config, parse_overrides(typed))
    with composition.naming_files():
        config = InferConfig.parse(composition.settings())
        with importing_torch():
            from trainrig.inference.run import infer

        infer(config)
    return 0

"""Write a trained model as ONNX, from raw records to predictions, and check it in onnxruntime.

trainrig export RUN [out=FILE] [data=PATH] [raw=false] [trust=true] [task.args.KEY=VALUE]
                    [include_records=true]

The check uses records of the training data, or of data=PATH. With raw=false the graph takes
prepared inputs of one size, and has no optional ones. A model that holds training records, as a
detector does, is exported only with include_records=true.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainrig.cli.arguments import Parser, model_settings
from trainrig.config.overrides import as_switch, parse_overrides, take
from trainrig.errors import ConfigError
from trainrig.formatting import counted, listed
from trainrig.io.files import absolute
from trainrig.terminal import log, print_table, short


def main(arguments: Sequence[str]) -> int:
    parser = Parser("export", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run, its model/, or a sweep")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="as above")
    given = parser.parse_args(arguments)
    overrides = parse_overrides(given.settings)
    raw = take(overrides, "raw")
    raw = raw is None or as_switch(raw, "raw")
    include_records = as_switch(take(overrides, "include_records"), "include_records")
    keys = "out", "data", "raw", "include_records", "trust", "task.args"
    config = model_settings(given.run, overrides, *keys)
    from trainrig.inference.export import export
    from trainrig.inference.records import sample_records
    from trainrig.inference.run import load_predictor

    path, predictor = absolute(config.out or Path(config.run, "model.onnx")), load_predictor(config)
    if predictor.holds_records and not include_records:
        raise ConfigError(
            "This model judges a record by training records that it holds, and whoever gets the "
            "file could read them. If that is all right, add include_records=true."
        )
    _show(export(predictor, path, sample_records(predictor, config), raw=raw))
    log.info(f"Wrote {short(path)}")
    return 0


def _show(graph: Mapping[str, Any]) -> None:
    rows = [
        [
            name + " (optional)" * entry["optional"],
            entry["dtype"],
            " x ".join(map(str, entry["shape"])),
            listed(entry["categories"] or entry["channels"] or entry["units"] or [""]),
        ]
        for name, entry in graph["inputs"].items()
    ]
    print_table(["input", "type", "shape", "categories, channels or unit"], rows)
    log.info(f"Outputs: {listed(graph['outputs'])}")
    log.info("\n  ".join(["Inside the graph:", *graph["inside"], "Scaling and the model"]))
    log.info("\n  ".join(["Outside the graph:", *(graph["outside"] or ["nothing"])]))
    if graph["synthetic"]:
        log.warning("The model was trained on synthetic data.")
    real = graph["real_records"]
    tried = (
        f"{counted(real, 'record')} of the data and on random ones" if real else "random records"
    )
    log.info(
        f"onnxruntime agrees with the model to a relative {graph['difference']:.1g}, on {tried}."
    )
    if not real:
        log.warning("No record of the data was at hand for the check. Give data=PATH.")
    if graph["ties"]:
        log.warning(f"Rounding gave {counted(graph['ties'], 'record')} another label or verdict.")

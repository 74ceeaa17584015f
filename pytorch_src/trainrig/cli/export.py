"""Write a trained model as ONNX, with its scaling inside, and check it in onnxruntime.

trainrig export RUN [out=FILE] [trust=true]
"""

from collections.abc import Sequence

from trainrig.cli.arguments import Parser, as_switch, take
from trainrig.config.overrides import parse_overrides
from trainrig.formatting import listed
from trainrig.io.files import absolute
from trainrig.terminal import log, print_table, short


def main(arguments: Sequence[str]) -> int:
    parser = Parser("export", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run, or its model/")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="out and trust")
    given = parser.parse_args(arguments)
    overrides = parse_overrides(given.settings)
    out, trust = take(overrides, "out"), as_switch(take(overrides, "trust"), "trust")
    if overrides:
        parser.error(f"unknown key {overrides[0].key_or_group}")
    from trainrig.inference.export import export
    from trainrig.predictor import load_model

    run = absolute(given.run.removeprefix("run="))
    path = absolute(out or run / "model.onnx")
    graph = export(load_model(run, trust=trust), path)
    rows = [
        [
            name,
            " x ".join(map(str, entry["shape"])),
            listed(entry["categories"] or entry["channels"] or entry["units"] or [""]),
        ]
        for name, entry in graph["inputs"].items()
    ]
    print_table(["input", "shape", "categories, channels or unit"], rows)
    log.info(f"Outputs: {listed(graph['outputs'])}")
    log.info("\n  ".join(["Outside the graph:", *(graph["outside"] or ["nothing"])]))
    if graph["synthetic"]:
        log.warning("The model was trained on synthetic data.")
    log.info(f"onnxruntime agrees with the model to a relative {graph['difference']:.1g}.")
    log.info(f"Wrote {short(path)}")
    return 0

"""Answer HTTP requests with a trained model. /docs describes the records that it takes.

trainrig serve RUN [host=127.0.0.1] [port=8000] [max_mb=10] [max_records=1000] [idle_seconds=10]

If TRAINRIG_TOKEN is set, each request must bring it as a bearer token. A host that other machines
can reach needs that, or require_token=false. Also, as for infer.py:
trust=true, task.args.KEY=VALUE, trainer.threads=N and trainer.accelerator=cpu.
"""

from collections.abc import Sequence

from trainrig.cli.arguments import Parser, model_settings
from trainrig.config.overrides import parse_overrides, take
from trainrig.terminal import log

MODEL_KEYS = ("trust", "task.args", "trainer.threads", "trainer.accelerator")


def main(arguments: Sequence[str]) -> int:
    parser = Parser("serve", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run, its model/, or a sweep")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="as above")
    given = parser.parse_args(arguments)
    from trainrig.compute.hardware import choose_device
    from trainrig.compute.ranks import Ranks
    from trainrig.inference.run import load_predictor, use_hardware
    from trainrig.predictor.storage import identify
    from trainrig.serving import server
    from trainrig.serving.app import create_app

    overrides, own_keys = parse_overrides(given.settings), server.ServerOptions.model_fields
    own = {key: value for key in own_keys if (value := take(overrides, key)) is not None}
    options = server.ServerOptions.parse(own)
    config = model_settings(given.run, overrides, *own_keys, *MODEL_KEYS)
    token = server.token_for(options)

    predictor, device = load_predictor(config), choose_device(config.trainer.accelerator, Ranks())
    use_hardware(config, predictor, device, Ranks())
    app = create_app(predictor.to(device), identify(config.run)["digest"], options, token)
    with server.bind(options.host, options.port) as listener:
        url = server.url_of(listener)
        log.info(f"Listening on {url}. {url}/docs describes the records. Ctrl-C stops it.")
        server.serve(app, listener, options.idle_seconds)
    return 0

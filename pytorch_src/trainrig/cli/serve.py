"""Answer HTTP requests with a trained model. /docs describes the records that it takes.

trainrig serve RUN [host=127.0.0.1] [port=8000] [max_mb=10] [max_records=1000]

If TRAINRIG_TOKEN is set, each request must bring it as a bearer token. Also, as for infer.py:
trust=true, task.args.KEY=VALUE, trainer.threads=N and trainer.accelerator=cpu.
"""

import os
from collections.abc import Sequence

from trainrig.cli.arguments import Parser, model_settings, take
from trainrig.config.overrides import parse_overrides
from trainrig.errors import ConfigError
from trainrig.terminal import log

TOKEN = "TRAINRIG_TOKEN"
MODEL_KEYS = ("trust", "task.args", "trainer.threads", "trainer.accelerator")


def main(arguments: Sequence[str]) -> int:
    parser = Parser("serve", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run, or its model/")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="as above")
    given = parser.parse_args(arguments)
    from trainrig.compute.hardware import choose_device
    from trainrig.compute.ranks import Ranks
    from trainrig.inference.run import load_predictor, use_hardware
    from trainrig.predictor.storage import identify
    from trainrig.serving import listening
    from trainrig.serving.app import ServerSettings, create_app

    overrides, own_keys = parse_overrides(given.settings), ServerSettings.model_fields
    own = {key: value for key in own_keys if (value := take(overrides, key)) is not None}
    settings = ServerSettings.parse(own)
    config = model_settings(given.run, overrides, *own_keys, *MODEL_KEYS)
    token = os.environ[TOKEN].strip() if TOKEN in os.environ else None
    if token == "":
        raise ConfigError(f"{TOKEN} is set, but empty. Give it a value, or unset it.")

    predictor, device = load_predictor(config), choose_device(config.trainer.accelerator, Ranks())
    use_hardware(config, predictor, device, Ranks())
    app = create_app(predictor.to(device), identify(config.run)["digest"], settings, token)
    with listening.bind(settings.host, settings.port) as listener:
        if not token and not listening.is_local(listener):
            log.warning(f"Anyone who can reach this machine can use the model. Set {TOKEN}.")
        url = listening.url_of(listener)
        log.info(f"Listening on {url}. {url}/docs describes the records. Ctrl-C stops it.")
        listening.serve(app, listener)
    return 0

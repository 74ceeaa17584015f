"""Answer HTTP requests with a trained model. /docs describes the records that it takes.

trainrig serve RUN [host=127.0.0.1] [port=8000] [max_mb=10] [max_records=1000] [idle_seconds=10]
                   [log=DIR] [log_mb=500] [drift_records=1000]

log=DIR keeps each record with its answer, and data=DIR reads them. /drift judges the latest
records, and /metrics is for Prometheus. SIGHUP loads RUN again, with no request dropped.

If TRAINRIG_TOKEN is set, each request must bring it as a bearer token. A host that other machines
can reach needs that, or require_token=false. Also, as for infer.py:
trust=true, task.args.KEY=VALUE, trainer.threads=N and trainer.accelerator=cpu.
"""

import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack
from queue import SimpleQueue

from trainrig.cli.arguments import Parser, model_settings
from trainrig.config.overrides import parse_overrides, take
from trainrig.io.files import absolute
from trainrig.terminal import log, short

MODEL_KEYS = ("trust", "task.args", "trainer.threads", "trainer.accelerator")


def main(arguments: Sequence[str]) -> int:
    parser = Parser("serve", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run, its model/, or a sweep")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="as above")
    given = parser.parse_args(arguments)
    # One that comes during the start is kept for later. Only this queue is safe in a handler.
    hangups: SimpleQueue[int] = SimpleQueue()
    signal.signal(signal.SIGHUP, lambda number, frame: hangups.put(number))
    from trainrig.serving import server
    from trainrig.serving.log import open_log
    from trainrig.serving.service import ServerOptions, Service

    overrides, own_keys = parse_overrides(given.settings), ServerOptions.model_fields
    own = {key: value for key in own_keys if (value := take(overrides, key)) is not None}
    options = ServerOptions.parse(own)
    config = model_settings(given.run, overrides, *own_keys, *MODEL_KEYS)
    token = server.token_for(options)

    service = Service(config, options)
    with server.bind(options.host, options.port) as listener, ExitStack() as stack:
        if options.log:
            folder = absolute(options.log)
            service.log = stack.enter_context(open_log(folder, round(options.log_mb * 1e6)))
            log.info(f"Log: {short(folder)}, of at most {options.log_mb:g} MB.")
        if (drift := service.drift())["status"] == "no_summary":
            log.warning(drift["message"])
        service.reload_on(hangups)
        digest, url = service.model.digest, server.url_of(listener)
        log.info(f"Model: {digest}. kill -HUP {os.getpid()} loads {config.run} again.")
        log.info(f"Listening on {url}. {url}/docs describes the records. Ctrl-C stops it.")
        server.serve(server.create_app(service, token), listener, options.idle_seconds)
    return 0

"""A `trainrig serve` process on 127.0.0.1, and requests to it."""

import http.client
import json
import os
import re
import signal
import time
from contextlib import closing, contextmanager

from prometheus_client.parser import text_string_to_metric_families

from support import Command


class Server:
    def __init__(self, command, port, token):
        self.command, self.port, self.token = command, port, token

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def ask(self, path, body=None, token=...):
        """The status and the text of the answer. With a `body`, the request is a POST."""
        token = self.token if token is ... else token
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def predict(self, records):
        status, text = self.ask("/predict", json.dumps({"records": records}))
        assert status == 200, text
        return json.loads(text)

    def get(self, path):
        status, text = self.ask(path)
        assert status == 200, text
        return json.loads(text)

    def reload(self):
        """Send SIGHUP, and wait until the server has tried. Return its answer to `/model`."""

        def attempts():
            found = metrics_in(self)
            return found["reloads_total ok"] + found["reloads_total failed"]

        before = attempts()
        os.kill(self.command.process.pid, signal.SIGHUP)
        self.command.wait_for(lambda: attempts() > before or time.sleep(0.05))
        return self.get("/model")


def metrics_in(server):
    """Each sample of `/metrics`, by its name without the prefix and the values of its labels."""
    families = text_string_to_metric_families(server.ask("/metrics")[1])
    return {
        " ".join([sample.name.removeprefix("trainrig_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


@contextmanager
def serving(trained, *settings, token=None, survives=True, cwd=None):
    env = {"TRAINRIG_TOKEN": token} if token else {}
    command = Command("serve", trained, "port=0", *settings, env=env, cwd=cwd or trained.resolve())

    def port():
        printed = out.read_text(encoding="utf-8") if (out := command._streams[0]).exists() else ""
        return re.search(r"Listening on http://127\.0\.0\.1:(\d+)\. ", printed)

    try:
        command.wait_for(port)
        yield Server(command, int(port()[1]), token)
        assert command.process.is_alive() or not survives
    finally:
        command.process.terminate()
    assert "Traceback" not in command.finish(20).err

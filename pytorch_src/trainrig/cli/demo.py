"""Write synthetic data in a format's own layout, to try trainrig on."""

from collections.abc import Sequence
from importlib import import_module

from trainrig.cli.arguments import Parser
from trainrig.config.formats import FORMATS
from trainrig.config.overrides import as_argument
from trainrig.errors import RunError
from trainrig.io.files import absolute
from trainrig.runs.folder import Folder
from trainrig.terminal import command_to_type, log, short


def main(arguments: Sequence[str]) -> int:
    parser = Parser("demo", __doc__)
    parser.add_argument("format", choices=[name for name, entry in FORMATS.items() if entry.demo])
    parser.add_argument("folder", type=absolute, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--records", type=int, metavar="N", help="how many to write")
    parser.add_argument("--seed", type=_seed, default=0)
    given = parser.parse_args(arguments)

    entry = FORMATS[given.format]
    size = {} if given.records is None else {"records": given.records}
    Folder.refuse_used(given.folder)
    demo = import_module(str(entry.demo))
    try:
        demo.write_demo(given.folder, seed=given.seed, **size)
    except OSError as error:
        raise RunError(f"Cannot write in {given.folder}: {error.strerror}.") from error
    jobs = [as_argument(*job) for job in getattr(demo, "JOBS", {}).values()]
    settings = [f"data={short(given.folder)}", *jobs[:1]]
    log.info(f"Wrote synthetic data to {short(given.folder)}")
    log.info(f"Next: {command_to_type('train', *settings)}")
    return 0


def _seed(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise ValueError(text)
    return int(text)

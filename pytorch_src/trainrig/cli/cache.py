"""Show the cache's size and entries, or clear it.

trainrig cache          list the entries, most recently used first
trainrig cache clear    remove all that no running process uses
"""

from collections.abc import Sequence
from datetime import datetime

from trainrig.cli.arguments import Parser
from trainrig.data.cache import folder
from trainrig.data.cache.folder import Entry
from trainrig.data.cache.keys import DamagedEntryError
from trainrig.data.cache.store import INDEX, Index
from trainrig.errors import RunError
from trainrig.formatting import counted, in_bytes
from trainrig.io.files import cache_root
from trainrig.terminal import log, print_table


def main(arguments: Sequence[str]) -> int:
    parser = Parser("cache", __doc__)
    parser.add_argument("action", nargs="?", choices=["clear"])
    action = parser.parse_args(arguments).action
    try:
        if action == "clear":
            log.info(f"Removed {_total(folder.clear())}.")
        entries = folder.list_entries()
    except OSError as error:
        raise RunError(f"Cannot use the cache in {cache_root()}: {error.strerror}.") from error
    log.info(f"Cache in {cache_root()}: {_total(entries)}")
    if entries:
        print_table(("Entry", "Size", "Last used", "In use", "Holds"), _rows(entries))
    return 0


def _total(entries: Sequence[Entry]) -> str:
    number = "1 entry" if len(entries) == 1 else f"{len(entries):,} entries"
    return f"{number}, {in_bytes(sum(entry.size for entry in entries))}"


def _rows(entries: Sequence[Entry]) -> list[tuple[str, ...]]:
    """Return a row for each entry. Inflated files come in thousands, so they share one."""
    unpacked = [entry for entry in entries if entry.name.startswith("unpacked/")]
    groups = [
        (entry.name, [entry], _contents(entry))
        for entry in entries
        if not entry.name.startswith("unpacked/")
    ]
    if unpacked:
        groups.append(("unpacked", unpacked, counted(len(unpacked), "inflated or parsed file")))
    return [
        (
            name,
            in_bytes(sum(entry.size for entry in group)),
            f"{datetime.fromtimestamp(group[-1].used):%Y-%m-%d %H:%M}",
            "yes" if any(entry.is_live for entry in group) else "",
            contents,
        )
        for name, group, contents in sorted(groups, key=lambda group: -group[1][-1].used)
    ]


def _contents(entry: Entry) -> str:
    if entry.name.startswith("demo/"):
        return "synthetic demo data"
    try:
        index = Index.load(entry.path)
    except (DamagedEntryError, OSError, ValueError, KeyError, TypeError):
        return "damaged, or of another release" if (entry.path / INDEX).exists() else "unfinished"
    return f"{counted(len(set(index.rows['id'].tolist())), 'record')}: {index.about}"

"""Repeat a run or an inference from its own record, and compare.

The status is 0 if the data and the results are the same to the byte, and 1 if not.
"""

from collections.abc import Sequence

from trainrig.cli.arguments import Parser
from trainrig.runs.folder import Folder
from trainrig.terminal import log, short


def main(arguments: Sequence[str]) -> int:
    parser = Parser("verify", __doc__)
    parser.add_argument("folder", metavar="DIR", help="a run or an inference")
    parser.add_argument(
        "trust", nargs="?", choices=["trust=true", "trust=false"], metavar="trust=true",
        help="allow the import of the modules that it names",
    )  # fmt: skip
    given = parser.parse_args(arguments)
    folder = Folder.open(given.folder)
    from trainrig.verify import verify

    findings = verify(folder, trust=given.trust == "trust=true")
    verdict = "differs" if findings.differences else "is the same, to the byte"
    log.info(f"Repeated, {short(folder.path)} {verdict}.")
    for difference in findings.differences:
        log.info(f"  {difference}")
    if findings.circumstances:
        log.info("Also changed:" if findings.differences else "Changed, to no effect:")
    for circumstance in findings.circumstances:
        log.info(f"  {circumstance}")
    return 1 if findings.differences else 0

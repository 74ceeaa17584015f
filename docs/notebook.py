"""Makes `tutorial.ipynb` from `tutorial.md`. Run it after an edit: a test compares the two."""

import json
import re
from pathlib import Path

PAGE = Path(__file__).with_name("tutorial.md")
CODE = re.compile(r"^```(sh|python)\n(.*?)\n```\n(?:\n```text\n(.*?)^```\n)?", re.S | re.M)
"""A block to run, and the output that the page shows for it."""


def cell(kind: str, source: str, **more: object) -> dict:
    return {"cell_type": kind, "metadata": {}, "source": source.splitlines(keepends=True), **more}


def notebook(page: str) -> dict:
    first, *rest = CODE.split(page)
    cells = [cell("markdown", first.strip())]
    for start in range(0, len(rest), 4):
        language, code, shown, prose = rest[start : start + 4]
        code = re.sub(r"^(?=trainrig)", "!", code, flags=re.M) if language == "sh" else code
        lines = shown.splitlines(keepends=True) if shown else []
        outputs = [{"output_type": "stream", "name": "stdout", "text": lines}] if lines else []
        cells.append(cell("code", code, execution_count=None, outputs=outputs))
        cells.append(cell("markdown", prose.strip()))
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 4}


if __name__ == "__main__":
    made = json.dumps(notebook(PAGE.read_text(encoding="utf-8")), indent=1, ensure_ascii=False)
    PAGE.with_suffix(".ipynb").write_text(made + "\n", encoding="utf-8")

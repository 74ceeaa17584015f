"""The `rddac` package's PyTorch tutorial, run from its own text with only the imports changed."""

import ast
import re

from support import shared_data

IMPORTS = {
    "import rddac": "import trainrig.datasets.rddac as rddac",
    "from rddac.pytorch import": "from trainrig.datasets.rddac.pytorch import",
}
ONLY_UPSTREAM_FAILS = "records(): GenerationError"


def is_code(paragraph):
    try:
        statements = ast.parse(paragraph).body
    except SyntaxError:
        return False
    # A heading can parse as a bare name.
    return not any(isinstance(getattr(s, "value", None), ast.Name) and "=" not in paragraph
                   for s in statements)  # fmt: skip


def cells():
    """The page's code, in runs that each end with the output shown for them, or with none."""
    page = shared_data("rddac").parents[1] / "interfaces" / "rddac-pytorch.txt"
    paragraphs, code = iter(page.read_text(encoding="utf-8").split("\n\n")), []
    for paragraph in paragraphs:
        if re.fullmatch(r"Output.*:", paragraph):
            yield "\n".join(code), next(paragraphs)
            code = []
        elif is_code(paragraph):
            code.append(paragraph)
    yield "\n".join(code), ""


def lines(text):
    """As words, since the page pads one line differently from the code that prints it."""
    return [line.split() for line in text.splitlines() if line != ONLY_UPSTREAM_FAILS]


def test_every_cell_prints_what_the_tutorial_shows(sample, tmp_path, capsys):
    (tmp_path / "data").symlink_to(sample)
    names, shown = {}, []
    for code, output in cells():
        for theirs, ours in IMPORTS.items():
            code = code.replace(theirs, ours)
        exec(code, names)
        assert lines(capsys.readouterr().out) == lines(output), code
        shown += lines(output)

    assert len(shown) == 14
    assert len(names["thickness"]._sim_ids) == 9000 - 123
    assert [batch["force_data"].shape for batch in names["loader"]] == [(16, 1000, 8), (2, 1000, 8)]

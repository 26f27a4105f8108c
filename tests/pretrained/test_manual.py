"""The manual's examples that download a model."""

import pytest
from manual import PAGES, ROOT, blocks

# tests/target runs the first, and test_finetuning.py the second, with a tiny model.
ELSEWHERE = ("docs/gpu.md", "docs/finetuning.md")


def downloading(page):
    return [code for kind, code in blocks(page) if kind == "python3"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("page", [x for x in PAGES if downloading(x) and x not in ELSEWHERE])
def test_the_examples_that_download_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for code in downloading(page):
        exec(compile(code, ROOT / page, "exec"), namespace)

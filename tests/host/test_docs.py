"""The links and Python examples in the docs. With a GPU, examples run on it."""

import re
from pathlib import Path

import pytest

from tsr_cutlass import epilogues

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def examples(page):
    """Each ```python block, padded so that a traceback gives its line. Fragments use ```py."""
    text = page.read_text(encoding="utf-8")
    blocks = re.finditer(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    found = ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]
    assert len(found) == text.count("```python"), f"{page} has an indented or unclosed example"
    return found


def pages():
    for page in PAGES:
        if blocks := examples(page):
            quick = [block for block in blocks if ".inspect(" not in block]
            yield pytest.param(page, quick, id=page.name)
            if quick != blocks:
                marks = pytest.mark.nvcc, pytest.mark.release
                yield pytest.param(page, blocks, id=f"{page.name} with builds", marks=marks)


@pytest.mark.filterwarnings("ignore:no GPU:RuntimeWarning")
@pytest.mark.parametrize(("page", "blocks"), list(pages()))
def test_examples_run(page, blocks, tmp_path, monkeypatch):
    for name in re.findall(r"^(?:import|from) (torch|jax|flax)", "".join(blocks), re.M):
        pytest.importorskip(name)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block, str(page), "exec"), namespace)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text, broken = page.read_text(encoding="utf-8"), []
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text):
        target = page.parent / path if path else page
        is_measured = "results" in Path(path).parts  # its sections are those that were last run
        if not target.exists() or (anchor and not is_measured and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_epilogue_reference_names_everything_public():
    text = (ROOT / "docs/reference/epilogues.md").read_text(encoding="utf-8")
    names = *epilogues.__all__, *epilogues.TileStats._fields
    assert [name for name in names if not re.search(rf"`(epilogues\.)?{name}\b", text)] == []

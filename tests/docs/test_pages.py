"""Links resolve, lists are complete, and the developer pages cite only code that exists."""

import functools
import re
import textwrap

import pytest

import mlcli.interop.onnx.ops  # noqa: F401  (registers the readers)
from mlcli.backends import Backend
from mlcli.interop.onnx.node import OPERATOR_READERS
from mlcli.layers import Context
from tests.docs.helpers import (
    DOCS_DIRECTORY,
    REPOSITORY_PATH,
    find_code_blocks,
    get_page_id,
    is_importable,
    read_page,
    read_prose,
)

PAGES = sorted([*REPOSITORY_PATH.glob("*.md"), *DOCS_DIRECTORY.glob("*.md")])
DEVELOPER_PAGES = [
    DOCS_DIRECTORY / f"{name}.md"
    for name in ("architecture", "extending", "python", "training-step", "writing-a-kernel", "writing-a-layer")
]


def find_anchors(page):
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def find_inline_code(page, pattern):
    """Return the inline code spans that match `pattern` entirely."""
    return [span for span in re.findall(r"`([^`]+)`", read_prose(page)) if re.fullmatch(pattern, span)]


@functools.cache
def collect_source_words():
    paths = [*REPOSITORY_PATH.glob("mlcli/**/*.py"), *REPOSITORY_PATH.glob("tests/**/*.py")]
    return {word for path in paths for word in re.findall(r"\w+", path.read_text(encoding="utf-8"))}


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_resolve_to_files_and_headings(page):
    broken_links = []
    for file_name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / file_name if file_name else page
        if not target.exists() or (anchor and anchor not in find_anchors(target)):
            broken_links.append(f"{file_name}#{anchor}")
    assert broken_links == []


def test_readme_lists_every_page():
    readme = read_page(REPOSITORY_PATH / "README.md")
    assert [page.name for page in DOCS_DIRECTORY.glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_onnx_page_lists_every_operator():
    table = read_page(DOCS_DIRECTORY / "onnx.md").partition("## Operators")[2]
    _header, *first_cells = re.findall(r"^\| ([A-Z][\w, ]+) \|", table, re.MULTILINE)
    assert set(", ".join(first_cells).split(", ")) == OPERATOR_READERS.keys()


@pytest.mark.parametrize("page", DEVELOPER_PAGES, ids=get_page_id)
def test_cited_paths_exist(page):
    paths = find_inline_code(page, r"[\w.-]+/[\w./-]*")
    assert [path for path in paths if not (REPOSITORY_PATH / path).exists()] == []


@pytest.mark.parametrize("page", DEVELOPER_PAGES, ids=get_page_id)
def test_cited_dotted_names_are_importable(page):
    assert [name for name in find_inline_code(page, r"mlcli(\.\w+)+") if not is_importable(name)] == []


@pytest.mark.parametrize("page", DEVELOPER_PAGES, ids=get_page_id)
def test_cited_identifiers_occur_in_the_source(page):
    example_words = {word for block in find_code_blocks(page) for word in re.findall(r"\w+", block.code)}
    cited_words = {word for name in find_inline_code(page, r"\w+(\.\w+)*") for word in name.split(".")}
    assert cited_words - collect_source_words() - example_words == set()


@pytest.mark.parametrize(("variable", "owner"), [("ops", Backend), ("ctx", Context)])
def test_cited_backend_and_context_attributes_exist(variable, owner):
    cited_names = {name for page in DEVELOPER_PAGES for name in re.findall(rf"`{variable}\.(\w+)", read_prose(page))}
    assert cited_names
    assert cited_names - {*dir(owner), *owner.__annotations__} == set()


def test_kernel_guide_excerpts_match_the_source():
    page = DOCS_DIRECTORY / "writing-a-kernel.md"
    excerpts = re.findall(r"From\s`(\S+)`:\n\n```python\n(.*?)```", read_page(page), re.DOTALL)
    assert len(excerpts) == len(find_code_blocks(page))
    for path, code in excerpts:
        source = (REPOSITORY_PATH / path).read_text(encoding="utf-8")
        assert code in source or textwrap.indent(code, "    ") in source, f"The excerpt of {path} is out of date."

import pkgutil
import re
from pathlib import Path
from typing import NamedTuple

REPOSITORY_PATH = Path(__file__).parents[2]
DOCS_DIRECTORY = REPOSITORY_PATH / "docs"

_CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


class CodeBlock(NamedTuple):
    language: str
    code: str


def read_page(page):
    return page.read_text(encoding="utf-8")


def find_code_blocks(page):
    return [CodeBlock(*groups) for groups in _CODE_BLOCK.findall(read_page(page))]


def read_prose(page):
    """Return the page's text without its code blocks."""
    return _CODE_BLOCK.sub("", read_page(page))


def is_importable(dotted_name):
    try:
        pkgutil.resolve_name(dotted_name)
    except AttributeError, ImportError:
        return False
    return True


def get_page_id(page):
    return page.name

"""A hook of mkdocs that gives a page to each source file and notebook that the manual links to.

A browser would download them, or show their equations in the wrong encoding.
"""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from nbconvert import MarkdownExporter

ROOT = Path(__file__).resolve().parents[1]
LINK = re.compile(r"\]\((?!http)([^)#]+\.(?:py|yaml|ipynb))\)")
UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    linked = set()
    for page in files.documentation_pages():
        folder = (ROOT / page.src_uri).parent
        linked |= {(folder / target).resolve() for target in LINK.findall(page.content_string)}
    for path in sorted(linked):
        name = path.relative_to(ROOT).as_posix()
        contents = _notebook(path, name) if path.suffix == ".ipynb" else _source(path, name)
        for uri, content in contents.items():
            files.append(
                File.generated(config, uri, content=content, inclusion=InclusionLevel.NOT_IN_NAV)
            )
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return LINK.sub(r"](\1.page.md)", markdown)


def _source(path: Path, name: str) -> dict[str, str | bytes]:
    code = f"````{path.suffix[1:]}\n{path.read_text('utf-8')}````\n"
    return {f"{name}.page.md": f"{UNSEARCHED}# `{name}`\n\n{code}"}


def _notebook(path: Path, name: str) -> dict[str, str | bytes]:
    """Its page, and the pictures in it."""
    text, resources = MarkdownExporter().from_filename(str(path), {"unique_key": path.stem})
    download = f'<a href="../{path.name}" download>Download this notebook</a>'
    pictures = {f"notebooks/{each}": data for each, data in resources["outputs"].items()}
    return {f"{name}.page.md": f"{text}\n\n{download}\n", **pictures}

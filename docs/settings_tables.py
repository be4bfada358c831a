"""A mkdocs hook that lists each agent's settings in the API reference, as `--help` does."""

from typing import Any

from eqxrl.cli.main import AGENTS
from eqxrl.settings import settings_of, show


def on_page_markdown(markdown: str, **_: Any) -> str:
    for agent in AGENTS:
        rows = [
            f"| `{each.name}` | `{show(each.default)}` | {each.meaning} | {each.allowed} |"
            for each in settings_of(agent).values()
        ]
        entry = f"::: eqxrl.{agent.__name__}\n"
        table = ["| setting | default | meaning | must be |", "| --- | --- | --- | --- |", *rows]
        markdown = markdown.replace(entry, "\n".join([entry, *table, ""]))
    return markdown

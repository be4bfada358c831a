"""The manual's reference tables, drawn from the declarations that `--help` is drawn from.

`python docs/tables.py` rewrites those that stand in pages. As a hook of mkdocs, this also adds each
agent's settings to the API reference, and keeps that long page from crowding the search results.
"""

import re
from pathlib import Path
from typing import Any

from eqxrl.cli.configure import OPTIONS
from eqxrl.cli.help import DOTTED, GROUPS, first_line, meaning_of
from eqxrl.cli.main import AGENTS, COMMANDS
from eqxrl.envs.host.atari import AtariParams
from eqxrl.settings import INT32_MAX, settings_of, show

MARKED = re.compile(r"(<!-- from the code: (\w+) -->\n)(?:\n|\|.*\n)*(<!-- end -->)")


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def commands() -> str:
    rows = [["`eqxrl AGENT`", "Train, evaluate, and write a run folder."]]
    for command in COMMANDS.values():
        usage = command.usage.removesuffix(" [key=value ...]").replace("|", " or ")
        rows.append([f"`eqxrl {usage}`", first_line(command.run)])
    return table(["command", "what it does"], rows)


def run_settings() -> str:
    known = dict(DOTTED)
    for owner in OPTIONS:
        known |= {x.name: (show(x.default), meaning_of(x)) for x in settings_of(owner).values()}
    in_order = [key for keys in GROUPS.values() for key in keys.split() if key in known]
    rows = [[f"`{key}={known[key][0]}`", known[key][1]] for key in in_order]
    return table(["setting and default", "meaning"], rows)


def atari() -> str:
    rows = [[f"`{x.name}={show(x.default)}`", x.meaning] for x in settings_of(AtariParams).values()]
    return table(["`env_params.` and default", "meaning"], rows)


TABLES = {each.__name__: each for each in (commands, run_settings, atari)}


def with_tables(markdown: str) -> str:
    return MARKED.sub(lambda found: f"{found[1]}\n{TABLES[found[2]]()}\n{found[3]}", markdown)


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri.startswith("tests/"):
        page.meta["search"] = {"exclude": True}
    if page.file.src_uri != "docs/api.md":
        return markdown
    page.meta["search"] = {"boost": 0.5}  # so that the page on a topic comes first
    markdown = re.sub(r"> To read the docstrings.*\n", "", markdown)
    for agent in AGENTS:
        rows = []
        for each in settings_of(agent).values():
            allowed = each.allowed.replace(f" and at most {INT32_MAX}", "").replace("null", "None")
            rows.append([f"`{each.name}`", f"`{each.default!r}`", each.meaning, allowed])
        entry = f"::: eqxrl.{agent.__name__}\n"
        settings = table(["setting", "default", "meaning", "must be"], rows)
        markdown = markdown.replace(
            entry, f"{entry}\n#### Settings of {agent.__name__}\n\n{settings}"
        )
    return markdown


if __name__ == "__main__":
    for page in Path(__file__).parent.glob("*.md"):
        page.write_text(with_tables(page.read_text("utf-8")), "utf-8")

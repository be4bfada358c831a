"""Write a table or a figure in place of an earlier one, but never in place of any other file."""

import re
import struct
import zlib
from pathlib import Path

from eqxrl.errors import InputError
from eqxrl.report.table_files import CSV_HEADERS
from eqxrl.storage.files import read_bytes, write_atomically

FIGURES, TABLES = (".png", ".pdf", ".svg"), (".tex", ".csv", ".md")
CREATOR = "eqxrl figure"
"""In the metadata of every figure."""

# Where each format keeps that. A paper that merely includes the figure has it elsewhere.
_FIGURE_MARKS = {
    ".png": rb"\A\x89PNG.{0,200}tEXtSoftware\0%s",
    ".pdf": rb"/Creator \(%s\)[^>]*>>\s*endobj\s*xref[^>]*>>[^>]*\Z",
    ".svg": rb"\A.{0,1500}<dc:title>%s</dc:title>",
}
_MATPLOTLIB_SIZES = {
    ".png": rb"\A\x89PNG.{8}IHDR(.{8}).{0,200}tEXtSoftware\0Matplotlib.{0,200}pHYs(.{4})",
    ".pdf": rb"/MediaBox \[ 0 0 (\d+\.?\d*) (\d+\.?\d*) \].*/Creator \(Matplotlib[^>]*>>"
    rb"\s*endobj\s*xref[^>]*>>[^>]*\Z",
    ".svg": rb'\A.{0,400}width="(\d+\.?\d*)pt" height="(\d+\.?\d*)pt".{0,1500}<dc:title>Matplotlib',
}
# People edit these by hand, which a checksum in the last line tells.
_SIGNATURES = {".tex": "% Written by eqxrl, {:08x}\n", ".md": "<!-- Written by eqxrl, {:08x} -->\n"}


def check_output(path: Path) -> None:
    if path.suffix.lower() not in (*FIGURES, *TABLES):
        raise InputError(
            f"out={path}: must end in .png, .pdf or .svg for a figure, or in .tex, .csv or .md "
            "for the table."
        )
    if path.exists() and not _is_replaceable(read_bytes(path), path.suffix.lower()):
        raise InputError(
            f"{path} was not written by this eqxrl's compare, or has been changed since, so it is "
            "left as it is. Delete it, or choose another name."
        )


def write_output(path: Path, content: bytes | str) -> None:
    if isinstance(content, str):
        content = _signed(content, path.suffix.lower()).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)


def _signed(text: str, suffix: str) -> str:
    return text + _SIGNATURES.get(suffix, "").format(zlib.crc32(text.encode()))


def _is_replaceable(content: bytes, suffix: str) -> bool:
    if not content:
        return True
    if suffix in FIGURES:
        is_marked = re.search(_FIGURE_MARKS[suffix] % CREATOR.encode(), content, re.DOTALL)
        return bool(is_marked) or _is_of_first_release(content, suffix)
    lines = content.decode("utf-8-sig", "replace").replace("\r\n", "\n").splitlines(keepends=True)
    if suffix == ".csv":
        return "".join(lines[:1]).removesuffix("\n") in CSV_HEADERS
    return "".join(lines) == _signed("".join(lines[:-1]), suffix)


def _is_of_first_release(content: bytes, suffix: str) -> bool:
    """Its figures have only Matplotlib's mark, but one of few sizes, none of them usual."""
    if (size := _inches(content, suffix)) is None:
        return False
    for panels in range(1, 100):
        columns, rows = min(panels, 3), (panels + 2) // 3
        for legend_lines in range(1, 9):
            width, height = 4.8 * columns, (3 + 0.16 * legend_lines) * rows
            if abs(size[0] - width) < 0.011 and abs(size[1] - height) < 0.011:  # a pixel
                return True
    return False


def _inches(content: bytes, suffix: str) -> tuple[float, float] | None:
    """The size of a figure that Matplotlib wrote. A PNG must be at 250 or 100 dots an inch."""
    if not (found := re.search(_MATPLOTLIB_SIZES[suffix], content, re.DOTALL)):
        return None
    if suffix != ".png":
        return float(found[1]) / 72, float(found[2]) / 72
    width, height, per_metre = struct.unpack(">III", found[1] + found[2])
    dpi = round(per_metre * 0.0254)
    return (width / dpi, height / dpi) if dpi in (100, 250) else None

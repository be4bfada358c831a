"""Numbers as people read them, and labels escaped for each file format.

A label must stay text: no format may read one as a command, as markup or as a formula.
"""

import math
import re
import unicodedata
from collections.abc import Iterable

CREATOR = "eqxrl figure"
"""In the metadata of every figure, so that `compare` knows its own."""
SHARE = "z.2f"
"""The format of a probability or a normalised score."""

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # a row's \\ would take these
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "−": "$-$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "∞": r"$\infty$",
}
_LIKE_LATIN = dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧοςϵϕ", "ABEZHIKMNOPTXoσεφ", strict=True))
_MARKDOWN = {
    **{character: f"\\{character}" for character in "\\`*_[]|"},
    **{character: f"&#{ord(character)};" for character in "<>&~$"},  # not all dialects escape these
}


def compact(count: float) -> str:
    """1500 as `1.5k`, and 2e6 as `2M`."""
    count = float(f"{count:.3g}")
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(count) >= size:
            return f"{count / size:.3g}{suffix}"
    return f"{count:.3g}"


def score(value: float | None) -> str:
    """A return to about four figures, or a dash where there is none."""
    if value is None or math.isnan(value):
        return "-"
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def even_format(values: Iterable[float]) -> str:
    """A format that gives these numbers the same decimals, and the largest about four digits."""
    sizes = sorted(abs(x) for x in values if x and math.isfinite(x))
    if not sizes:
        return "z.0f"
    if not 1e-4 <= sizes[-1] < 1e9:
        return "z.2e"
    decimals, typical = _decimals(sizes[-1]), _decimals(sizes[len(sizes) // 2])
    # An outlier must leave the typical number two digits, which may take two more decimals.
    decimals = max(decimals, min(typical - 2, decimals + 2))
    while decimals and all(f"{x:.{decimals}f}".endswith("0") for x in sizes):
        decimals -= 1
    return f"z.{decimals}f"


def _decimals(size: float) -> int:
    """Those of 1234, 123.4, 1.234, 0.123 and 0.0123."""
    power = math.floor(math.log10(size))
    return max(0, 3 - power if power >= 0 else 2 - power)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def for_latex(label: str) -> str:
    text = "".join(_LATEX.get(x) or _greek(x) for x in _one_line(label))
    return re.sub(r"([-',])(?=\1)", r"\1{}", text)  # or two would join into another character


def for_markdown(label: str) -> str:
    text = "".join(_MARKDOWN.get(character, character) for character in _one_line(label))
    # Within a word an underscore is no markup, so a setting's name can be searched for.
    return re.sub(r"(?<=[A-Za-z0-9])\\_(?=[A-Za-z0-9])", "_", text)


def for_spreadsheet(label: str) -> str:
    """A leading apostrophe is how a spreadsheet is told that a cell is text."""
    text = _one_line(label)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def _greek(character: str) -> str:
    """pdfLaTeX has Greek letters only in maths."""
    character = _LIKE_LATIN.get(character, character)
    found = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(character, ""))
    if not found or not "Α" <= character <= "ω":
        return character
    name = found[2].lower().replace("lamda", "lambda")
    return f"$\\{name if found[1] == 'SMALL' else name.title()}$"


def _one_line(label: str) -> str:
    printable = "".join(x if x.isprintable() else " " for x in label)
    return unicodedata.normalize("NFC", printable).strip()

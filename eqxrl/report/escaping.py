"""Labels that stay text: no format may read one as a command, as markup or as a formula."""

import re
import unicodedata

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


def for_latex(label: str) -> str:
    text = "".join(_LATEX.get(x) or _greek(x) for x in _one_line(label))
    return re.sub(r"([-',])(?=\1)", r"\1{}", text)  # or two would join into another character


def _greek(character: str) -> str:
    """pdfLaTeX has Greek letters only in maths."""
    character = _LIKE_LATIN.get(character, character)
    found = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(character, ""))
    if not found or not "Α" <= character <= "ω":
        return character
    name = found[2].lower().replace("lamda", "lambda")
    return f"$\\{name if found[1] == 'SMALL' else name.title()}$"


def for_markdown(label: str) -> str:
    text = "".join(_MARKDOWN.get(character, character) for character in _one_line(label))
    # Within a word an underscore is no markup, so a setting's name can be searched for.
    return re.sub(r"(?<=[A-Za-z0-9])\\_(?=[A-Za-z0-9])", "_", text)


def for_spreadsheet(label: str) -> str:
    """A leading apostrophe is how a spreadsheet is told that a cell is text."""
    text = _one_line(label)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def _one_line(label: str) -> str:
    printable = "".join(x if x.isprintable() else " " for x in label)
    return unicodedata.normalize("NFC", printable).strip()

"""Text from a file or a label, made safe to show. A terminal would obey its control characters."""

import logging
import re

# Beside the controls, those that break a line, reverse the text after them or cannot be encoded.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(label: str) -> str:
    """One line, with each control character spelt as Python spells it."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], label)


def printable_lines(message: str) -> str:
    return "\n".join(map(printable, message.split("\n")))


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable_lines(record.getMessage()), ()
    return True


logging.getLogger("eqxrl").addFilter(_make_printable)

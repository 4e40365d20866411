"""What the cells of a CSV trace mean: numbers, ids and gaps."""

import re
from decimal import Decimal
from urllib.parse import quote, unquote

_PLAIN = re.compile(r"\s*(-?[0-9]{1,18})(?:[.,]00?)?\s*")
# Thousands are set apart by one mark throughout; a fraction follows another, and is all zeros.
_WHOLE = re.compile(
    r"([+-]?)([0-9]+|[1-9][0-9]{0,2}([,.'\u2019_ \xa0\u2009\u202f])[0-9]{3}(?:\3[0-9]{3})*)"
    r"(?:(?!\3)[.,]0+)?"
)
_THOUSANDS_OR_FRACTION = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_SCIENTIFIC = re.compile(r"[+-]?[0-9]+(?:[.,][0-9]*)?[eE][+-]?[0-9]{1,3}")
_GAP = re.compile(r"[0-9]+-[0-9]+(?:@[0-9]+:[0-9]+)?")
_LONGEST_NUMBER = 64

# MiniMalloc knows no quotes, spreadsheets also split at semicolons, and readers trim spaces.
_UNSAFE = r'[,;"\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]|^\s|\s\Z'
_NEEDS_MARK = re.compile(rf"^[=+\-@']|^\Z|{_UNSAFE}")
_NEEDS_ESCAPE = re.compile(rf"%|{_UNSAFE}")


def parse_integer(cell: str) -> int:
    """The one integer that `cell` can mean. The `ValueError` continues "size is '1.5', ..."."""
    if plain := _PLAIN.fullmatch(cell):
        return int(plain[1])
    text = cell.strip().replace("\u2212", "-")
    if len(text) > _LONGEST_NUMBER:
        raise ValueError("which is too long for a number")
    if _THOUSANDS_OR_FRACTION.fullmatch(text):
        raise ValueError("which could be thousands or a fraction; write it in plain digits")
    if _SCIENTIFIC.fullmatch(text):
        exact = Decimal(text.replace(",", "."))
        if int(exact.as_tuple().exponent) > 0:
            raise ValueError("which may have been rounded; format the column to show every digit")
        if exact == int(exact):
            text = str(int(exact))
    whole = _WHOLE.fullmatch(text)
    if not whole:
        raise ValueError("which is not a whole number; write it in plain digits, with no unit")
    number = int(whole[1] + re.sub("[^0-9]", "", whole[2]))
    if abs(number) >= 2**63 - 1:  # leaves room to turn an inclusive end into an upper
        raise ValueError("which does not fit in 64 bits; check its unit")
    return number


def check_gaps(cell: str) -> None:
    if not all(map(_GAP.fullmatch, cell.split())):
        raise ValueError("which is not a list such as '2-4 6-8@0:16'")


def write_id(name: str) -> str:
    """A cell that needs no quotes and is no formula: `name`, or ' and its percent-encoding."""
    if not _NEEDS_MARK.search(name):
        return name
    return "'" + _NEEDS_ESCAPE.sub(lambda char: quote(char[0], errors="surrogatepass"), name)


def read_id(cell: str) -> str:
    """Undo `write_id`. A cell that it cannot have written is the id as it stands."""
    cell = cell.strip()
    if not cell.startswith("'"):
        return cell
    try:
        name = unquote(cell[1:], errors="surrogatepass")
    except UnicodeDecodeError:
        return cell
    return name if write_id(name) == cell else cell

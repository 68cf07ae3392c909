"""Read a table from a text file."""

from pathlib import Path

import chardet

from lossjump.errors import InputError
from lossjump.io.datafiles import limits
from lossjump.io.datafiles.columns import Columns, ColumnSpec
from lossjump.io.datafiles.source import DataSource
from lossjump.io.datafiles.table import read_table

# A short, mostly ASCII table cannot identify its code page: among all codecs, "°C" in
# Windows-1252 is detected as Thai. So the candidates are the documented ones.
_DEFAULT_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_ENCODING_HINT = (
    "Set `encoding` to the file's codec, such as cp1251, or save it as UTF-8 "
    '("CSV UTF-8" in a spreadsheet).'
)


def read_text_table(path: Path, source: DataSource, spec: ColumnSpec, notes: list[str]) -> Columns:
    """Return the columns that `spec` names in the text file `path`, under the options in `source`.

    `notes` receives a note on everything that is skipped or interpreted.
    """
    text, encoding = _decode_file(path, source.encoding)
    lines = _split_lines(text)
    del text
    # Text in any other code page also passes for Windows-1252.
    assumption = "Decoded the text as Windows-1252. Set `encoding` for another code page."
    is_assumed = encoding == "cp1252" and not source.encoding and not all(map(str.isascii, lines))
    if is_assumed:
        notes.append(assumption)
    try:
        return read_table(lines, spec, source.decimal, notes)
    except InputError as error:
        if is_assumed and not str(error).isascii():
            raise InputError(f"{error} {assumption}") from error
        raise


def _decode_file(path: Path, encoding: str | None) -> tuple[str, str]:
    """Return the text of `path` and its codec, which is detected if `encoding` is None."""
    data = path.read_bytes()
    if not encoding:
        detected = chardet.detect(
            data, max_bytes=len(data) + 1, include_encodings=_DEFAULT_ENCODINGS, compat_names=False
        )
        if not (encoding := detected["encoding"]):
            raise InputError(f"its content looks like {detected['mime_type']}. {_ENCODING_HINT}")
    try:
        return data.decode(encoding), encoding
    except (LookupError, ValueError) as error:
        raise InputError(f"cannot decode it as {encoding} ({error}). {_ENCODING_HINT}") from error


def _split_lines(text: str) -> list[str]:
    """Return the lines of `text`. The last is empty if it ends with a line break."""
    # A logger that loses power leaves NUL padding, and DOS programs end a file with Ctrl-Z.
    text = text.removeprefix("\ufeff").rstrip("\0\x1a")
    # Blocks of cells are joined by NUL. A cell that is read and has one is then not a number.
    text = text.replace("\0", "\N{SYMBOL FOR NULL}")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    limits.check_size(text.count("\n"), limits.MAX_ROWS, "lines")
    return text.split("\n")

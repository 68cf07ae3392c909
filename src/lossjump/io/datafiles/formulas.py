"""Find the formulas of an XLSX sheet that were saved without being calculated."""

import re
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

_FORMULA_END = rb"(?:</(?:\w+:)?f>|<(?:\w+:)?f\b[^>]*/>)\s*"
_NO_VALUE = re.compile(_FORMULA_END + rb"(?!\s|<(?:\w+:)?v\b[^>/]*>[^<])")
_ZERO_VALUE = re.compile(_FORMULA_END + rb"<(?:\w+:)?v>0<")
_RECALCULATION_REQUEST = re.compile(rb"fullCalcOnLoad=.(1|true)")


def find_uncalculated_formulas(path: Path, sheet_name: str) -> Iterator[tuple[int, int, str]]:
    """Yield the row index, column index and formula of each such cell in a sheet of `path`.

    Libraries that write formulas store no value, or store 0 and request a recalculation.
    `sheet_name` selects the sheet.
    """
    # Scanning the XML spares calculated workbooks a second parse by the much slower openpyxl.
    with ZipFile(path) as archive:
        has_missing_value = has_zero = requests_recalculation = False
        for name in archive.namelist():
            if name.endswith("workbook.xml"):
                requests_recalculation = bool(_RECALCULATION_REQUEST.search(archive.read(name)))
            elif "worksheets/" in name and name.endswith(".xml"):
                xml = archive.read(name)
                if b"f>" in xml:
                    has_missing_value |= bool(_NO_VALUE.search(xml))
                    has_zero |= bool(_ZERO_VALUE.search(xml))
    if not (has_missing_value or (has_zero and requests_recalculation)):
        return

    import openpyxl

    with path.open("rb") as formula_file, path.open("rb") as value_file:
        formulas = openpyxl.load_workbook(formula_file, read_only=True)[sheet_name]
        values = openpyxl.load_workbook(value_file, read_only=True, data_only=True)[sheet_name]
        formulas.reset_dimensions()
        values.reset_dimensions()
        for formula_row, value_row in zip(formulas.rows, values.rows, strict=True):
            for cell, stored in zip(formula_row, value_row, strict=True):
                # A formula that evaluates to "" is stored as a string without a value.
                if cell.data_type == "f" and (
                    (stored.value is None and stored.data_type == "n")
                    or (stored.value == 0 and requests_recalculation)
                ):
                    yield cell.row - 1, cell.column - 1, getattr(cell.value, "text", cell.value)

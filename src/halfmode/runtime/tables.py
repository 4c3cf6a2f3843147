"""A tolerant reader of small text tables: any common delimiter, title lines, blank rows and decimal commas.

"2,200" and "2.200" each mean 2.2 in some locales and 2200 in others. Such a cell is rejected unless other cells
establish the decimal separator.
"""

import csv
import io
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from halfmode.runtime.errors import InputError, suggest_name
from halfmode.runtime.inputs import open_text
from halfmode.runtime.output_reservations import validate_input_not_reserved
from halfmode.runtime.progress import log

MAX_TABLE_BYTES = 100_000_000
MAX_LINES_ABOVE_HEADER = 1000
_DELIMITERS = "\t;|, "
_MISSING_VALUE_MARKERS = {"", "-", "--", "na", "n/a", "nan", "none", "null"}
# Upper bounds of the columns whose values can exceed 1000. In any other column, "1.250" can only be 1.25.
_MAX_COLUMN_VALUES = {
    "exposure": 1e6,
    "distance_mpc": 1e5,
    **dict.fromkeys(("center_x", "center_y", "column", "row"), 5e4),
}
# Excludes spreadsheet error values, which also start with "#".
_COMMENT_PATTERN = re.compile(r"\s*#(?!DIV/0|N/A|(?:VALUE|NUM|REF)!|NAME\?)")
_THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")


def parse_number(text: str) -> float | None:
    """Parse a number with a decimal point or comma. Return None for NaN and for non-numeric text."""
    try:
        value = float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        return None
    return None if math.isnan(value) else value


def find_ambiguous_separator(text: str) -> str | None:
    """Return the point or comma in `text` if it could be either a decimal or a thousands separator."""
    match = _THOUSANDS_PATTERN.fullmatch(text)
    return match[1] if match else None


def find_decimal_separators(texts: Iterable[str]) -> set[str]:
    """Return the characters that `texts` use unambiguously as decimal separators, as "0,25" and "1800.5" do."""
    separators: set[str] = set()
    for text in texts:
        new_separators = {separator for separator in ".," if separator in text} - separators
        if new_separators and not find_ambiguous_separator(text) and parse_number(text) is not None:
            separators |= new_separators
    return separators


def parse_ambiguous_number(text: str) -> tuple[float, int]:
    """Return the values of `text` with its separator read as a decimal and as a thousands separator."""
    return float(text.replace(",", ".")), int(re.sub("[.,]", "", text))


@dataclass(frozen=True)
class TableRow:
    """One data row. The keys of `cells` are normalised column names; cells with a missing value are omitted.

    `ambiguous_separators` maps each column to the characters that may be thousands separators in it.
    """

    table_path: Path
    line_number: int
    cells: Mapping[str, str]
    ambiguous_separators: Mapping[str, set[str]]

    def build_error(self, reason: str) -> InputError:
        """Return an `InputError` that names this row's file and line."""
        return InputError(f"{self.table_path}, line {self.line_number}: {reason}")

    def get_number(self, column: str) -> float | None:
        """Return the cell as a float, or None if it is missing. Raise `InputError` if non-numeric or ambiguous."""
        if column not in self.cells:
            return None
        text = self.cells[column]
        if find_ambiguous_separator(text) in self.ambiguous_separators[column]:
            decimal_value, integer_value = parse_ambiguous_number(text)
            if abs(integer_value) < _MAX_COLUMN_VALUES.get(column, np.inf) or "," in text:
                remedy = f"write {integer_value}, or {decimal_value:.4f}"
                raise self.build_error(
                    f"{column} is '{text}', which could be {integer_value} or {decimal_value:g}; {remedy}"
                )
        value = parse_number(text)
        if value is None:
            raise self.build_error(f"{column} is '{text}', which is not a number")
        return value

    def get_path(self, column: str) -> Path | None:
        """Return the cell as a path relative to the table's directory, or None if it is missing."""
        if column not in self.cells:
            return None
        path = self.table_path.parent / Path(self.cells[column].replace("\\", "/")).expanduser()
        validate_input_not_reserved(path)
        return path


@dataclass(frozen=True)
class _Header:
    line_number: int
    delimiter: str
    names: list[str]


@dataclass(frozen=True)
class _Record:
    line_number: int
    cells: list[str]
    is_comment: bool


def normalise_column_name(text: str) -> str:
    """Convert to lower case, strip a leading `#`, and replace spaces and hyphens with `_`."""
    return re.sub(r"[\s-]+", "_", text.lstrip("# ").lower())


def read_rows(path: Path, required: Collection[str], optional: Collection[str] = ()) -> list[TableRow]:
    """Read the data rows below the header, which must name all `required` columns.

    A column name that nearly matches a `required` or `optional` one is rejected as a misspelling.
    """
    lines, known_columns = _read_lines(path), {*required, *optional}
    header = _find_header(path, lines, set(required), known_columns)
    if header is None:
        raise InputError(f"{path}: no header line names the columns {', '.join(required)}")
    _validate_column_spelling(path, set(header.names), known_columns)
    return _parse_rows(path, header, lines)


def has_column(path: Path, column: str) -> bool:
    """Return whether a header line of the table names `column`."""
    return _find_header(path, _read_lines(path), {column}, {column}) is not None


def read_preamble(path: Path) -> list[str]:
    """Read the titles, comments and header above the first line that starts with a number. They may state units."""
    preamble = []
    for line in _read_lines(path)[:MAX_LINES_ABOVE_HEADER]:
        if re.match(r'[\s"]*[-+]?\.?\d[-+\d.eE]*($|[\s",;|])', line):
            break
        if re.search(r"\w", line):
            preamble.append(line.strip())
    return preamble


def read_numeric_table(path: Path) -> np.ndarray:
    """Read an all-numeric table as an array of shape (row_count, column_count), skipping titles and headers."""
    lines = _read_lines(path)
    records = [
        record for record in _iterate_records(path, lines, _detect_numeric_delimiter(lines)) if not record.is_comment
    ]
    commas_are_decimal = "," in find_decimal_separators(cell for record in records for cell in record.cells)
    rows: list[list[float | None]] = []
    for record in records:
        cells = [cell for cell in record.cells if cell]
        if not rows and _is_text_line(cells):
            continue
        ambiguous_flags = [find_ambiguous_separator(cell) == "," and not commas_are_decimal for cell in cells]
        values = [
            None if is_ambiguous else parse_number(cell)
            for cell, is_ambiguous in zip(cells, ambiguous_flags, strict=True)
        ]
        column_count = len(rows[0] if rows else values)
        if None in values or len(values) != column_count:
            raise InputError(
                f"{path}, line {record.line_number}: expected {column_count} numbers, found {record.cells}"
            )
        rows.append(values)
    if not rows:
        raise InputError(f"{path} contains no numeric rows")
    return np.array(rows, float)


def _detect_numeric_delimiter(lines: list[str]) -> str:
    """Infer the delimiter from the last non-comment line that contains a digit."""
    last_line = next(
        (line for line in reversed(lines) if re.search(r"\d", line) and not _COMMENT_PATTERN.match(line)), ""
    )
    default_delimiter = " " if re.search(r"\d +[-+.\d]", last_line) else ","
    return next((delimiter for delimiter in "\t;|" if delimiter in last_line), default_delimiter)


def _is_text_line(cells: list[str]) -> bool:
    """Return whether `cells` form a title or header, as opposed to a data row with an invalid cell."""
    first_value, *other_values = map(parse_number, cells)
    is_invalid_value = cells[0].startswith("#") or cells[0].lower() in _MISSING_VALUE_MARKERS
    return first_value is None and not is_invalid_value and (not other_values or None in other_values)


def _read_lines(path: Path) -> list[str]:
    with open_text(path, "a table") as file:
        # The second test bounds the decompressed size of a gzipped table.
        if path.stat().st_size > MAX_TABLE_BYTES or len(text := file.read(MAX_TABLE_BYTES + 1)) > MAX_TABLE_BYTES:
            raise InputError(f"{path} exceeds the size limit for a table, {MAX_TABLE_BYTES // 10**6} MB")
    return list(io.StringIO(text))


def _iterate_records(
    path: Path, lines: list[str], delimiter: str, start: int = 0, stop: int | None = None
) -> Iterator[_Record]:
    """Yield the non-blank CSV records of `lines[start:stop]`, with one-based line numbers."""
    normalised_lines = [_normalise_line(line, delimiter) for line in lines[start:stop]]
    reader = csv.reader(normalised_lines, delimiter=delimiter, skipinitialspace=True)
    record_start = 0
    try:
        for cells in reader:
            if any(stripped_cells := [cell.strip() for cell in cells]):
                yield _Record(
                    start + reader.line_num,
                    stripped_cells,
                    bool(_COMMENT_PATTERN.match(normalised_lines[record_start])),
                )
            record_start = reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: {error}") from None


def _normalise_line(line: str, delimiter: str) -> str:
    if line.count('"') % 2 and _COMMENT_PATTERN.match(line):
        line = line.replace('"', "")  # an unmatched quote would extend the cell over the following rows
    return line.replace("\t", " ") if delimiter == " " else line


def _find_header(path: Path, lines: list[str], required: set[str], known_columns: set[str]) -> _Header | None:
    """Return the best-scoring line and delimiter: a title or comment may also contain the `required` names."""
    data_line_indices = (
        index
        for index in reversed(range(len(lines)))
        if lines[index].strip() and not _COMMENT_PATTERN.match(lines[index])
    )
    last_index = next(data_line_indices, 0)
    best_header = None
    best_score: tuple[int, ...] = ()
    for delimiter in _DELIMITERS:
        data_column_counts = [
            _count_columns(record.cells)
            for record in _iterate_records(path, lines, delimiter, last_index, last_index + 1)
        ]
        for index in range(min(len(lines), MAX_LINES_ABOVE_HEADER)):
            for record in _iterate_records(path, lines, delimiter, index, index + 1):
                cells = record.cells[1:] if delimiter == " " and record.cells[0] == "#" else record.cells
                names = [normalise_column_name(cell) for cell in cells]
                known_count = len(known_columns.intersection(names))
                score = (
                    known_count > 1,
                    not record.is_comment,
                    known_count,
                    _count_columns(names) in data_column_counts,
                    -index,
                )
                if required.issubset(names) and score > best_score:
                    best_header, best_score = _Header(record.line_number, delimiter, names), score
    return best_header


def _count_columns(cells: list[str]) -> int:
    """Count the cells, excluding trailing empty ones."""
    return max((position for position, cell in enumerate(cells, 1) if cell), default=0)


def _validate_column_spelling(path: Path, columns: set[str], known_columns: set[str]) -> None:
    """Reject a near miss of a known column, which would be silently ignored like any other extra column."""
    for column in sorted(columns - known_columns):
        if matches := get_close_matches(column, known_columns - columns, n=1, cutoff=0.85):
            raise InputError(f"{path}: unknown column '{column}'; {suggest_name(column, matches)}")


def _parse_rows(path: Path, header: _Header, lines: list[str]) -> list[TableRow]:
    column_names = [name for name in header.names if name]
    if duplicate_names := {name for name in column_names if column_names.count(name) > 1}:
        raise InputError(f"{path}: the column {', '.join(sorted(duplicate_names))} appears twice in the header")
    cells_by_line = {}
    for record in _filter_comments(
        path, header, list(_iterate_records(path, lines, header.delimiter, header.line_number))
    ):
        if _count_columns(record.cells) > len(header.names):
            raise InputError(
                f"{path}, line {record.line_number}: {len(record.cells)} cells, but {len(header.names)} column names"
            )
        pairs = zip(header.names, record.cells, strict=False)
        cells_by_line[record.line_number] = {
            name: cell for name, cell in pairs if cell.lower() not in _MISSING_VALUE_MARKERS
        }
    if not cells_by_line:
        raise InputError(f"{path} has a header and no rows")
    ambiguous_separators = _find_ambiguous_separators(header.names, cells_by_line.values())
    return [TableRow(path, line_number, cells, ambiguous_separators) for line_number, cells in cells_by_line.items()]


def _filter_comments(path: Path, header: _Header, records: list[_Record]) -> Iterator[_Record]:
    """Drop comment records. `#2` is a name, unless the other names are numbers; `#J0946` is a commented-out row."""
    has_numeric_names = any(parse_number(record.cells[0]) is not None for record in records if not record.is_comment)
    for record in records:
        first_cell = record.cells[0]
        has_row_shape = len(record.cells) == len(header.names) > 1 and first_cell != "#"
        if not record.is_comment or (
            has_row_shape and not has_numeric_names and re.fullmatch(r"#\d+[a-zA-Z]?", first_cell)
        ):
            yield record
        elif has_row_shape:
            log.warning(
                "%s, line %d, is skipped as a comment; if %s is a name, quote it", path, record.line_number, first_cell
            )


def _find_ambiguous_separators(columns: list[str], rows: Collection[Mapping[str, str]]) -> dict[str, set[str]]:
    """Map each column to the characters that may be thousands separators in it.

    A column in `_MAX_COLUMN_VALUES` must establish its own decimal separator; the others use the whole table's.
    """
    column_decimals = {column: find_decimal_separators(cells.get(column, "") for cells in rows) for column in columns}
    table_decimals = set().union(*column_decimals.values())
    ambiguous_separators = {}
    for column in columns:
        if column in _MAX_COLUMN_VALUES:
            ambiguous_separators[column] = {".", ","} - column_decimals[column]
        else:
            ambiguous_separators[column] = {","} - table_decimals
    return ambiguous_separators

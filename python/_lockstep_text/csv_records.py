"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence

from .errors import InputError
from .json_records import LONGEST_RECORD

_LINES_ABOVE_HEADER = 20


class CsvRecords:
    """The header is the first line that names a wanted field. `line` is the last row's first."""

    def __init__(
        self,
        name: object,
        blocks: Iterator[str],
        wanted: Sequence[str],
        delimiters: str,
        quoted: bool,
    ) -> None:
        csv.field_size_limit(LONGEST_RECORD)
        self._name, self._lines = name, _lines_in(blocks)
        self._wanted = {field.casefold() for field in wanted}
        self._delimiters, self._quoted = delimiters, quoted
        self.line = 1

    def __iter__(self) -> Iterator[dict[str, str]]:
        top = list(itertools.islice(self._lines, _LINES_ABOVE_HEADER))
        if not "".join(top).strip():
            return
        above, delimiter, header = self._find_header(top)
        # Where the rows end in CRLF, so may the lines within a cell.
        has_crlf = top[above].endswith("\r\n")
        lines = itertools.chain(top[above + 1 :], self._lines)
        is_spaced = f"{delimiter} " in top[above]  # As people type it.
        rows = csv.reader(
            lines,
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE,
            strict=True,
            skipinitialspace=is_spaced,
        )
        self.line = above + 2
        try:
            for row in rows:
                if len(row) != len(header) and self._is_ragged(row, header):
                    raise csv.Error(f"it has {len(row)} cell(s), and the header {len(header)}")
                if has_crlf:
                    row = [cell.replace("\r\n", "\n") for cell in row]
                if any(map(str.strip, row)) and row != header:  # Joined files repeat it.
                    yield dict(itertools.zip_longest(header, row[: len(header)], fillvalue=""))
                self.line = above + 2 + rows.line_num
        except csv.Error as error:
            raise InputError(
                f"{self._name}, line {self.line}, read with the delimiter {delimiter!r}: {error}. "
                "Quote the cells, or give --delimiter or --no-quoting"
            ) from None

    @staticmethod
    def _is_ragged(row: list[str], header: list[str]) -> bool:
        """Blank lines and empty cells at the end do no harm."""
        if len(row) > len(header):
            return any(row[len(header) :])
        return any(map(str.strip, row)) and any(header[len(row) :])

    def _find_header(self, top: list[str]) -> tuple[int, str, list[str]]:
        for above, line in enumerate(top):
            for delimiter in self._delimiters:
                try:
                    header = [
                        cell.strip()
                        for cell in next(
                            csv.reader([line], delimiter=delimiter, skipinitialspace=True)
                        )
                    ]
                except csv.Error:
                    continue
                names = [cell.casefold() for cell in header]
                if repeated := [name for name in self._wanted if names.count(name) > 1]:
                    raise InputError(f"{self._name} has two columns named '{repeated[0]}'")
                if self._wanted.intersection(names):
                    return above, delimiter, header
        raise InputError(
            f"{self._name} has no column named {' or '.join(sorted(self._wanted))} (see --field); "
            f"its first line is {top[0].strip()!r:.200}"
        )


def _lines_in(blocks: Iterator[str]) -> Iterator[str]:
    held: list[str] = []
    for block in blocks:
        held.append(block)
        if "\n" in block or "\r" in block:
            *whole, last = io.StringIO("".join(held), newline="")
            yield from whole
            held = [last]
    yield from io.StringIO("".join(held), newline="")

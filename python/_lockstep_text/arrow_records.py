"""Parquet and Arrow, by pyarrow, a batch at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

from .errors import InputError, first_line_of, import_for
from .streams import Stream

_BATCH_ROWS = 256


class ArrowRecords:
    """Only the wanted columns are converted. `line` is the last row's number."""

    def __init__(self, stream: Stream, is_parquet: bool, wanted: Sequence[str]) -> None:
        self._stream, self._is_parquet = stream, is_parquet
        self._wanted = {field.casefold() for field in wanted}
        self._arrow = import_for(str(stream.name), "pyarrow", "pyarrow")
        self.line = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        try:
            for batch in self._parquet_batches() if self._is_parquet else self._arrow_batches():
                for first in range(0, batch.num_rows, _BATCH_ROWS):
                    for record in batch.slice(first, _BATCH_ROWS).to_pylist():
                        self.line += 1
                        yield record
        except (self._arrow.ArrowException, UnicodeError) as error:
            raise InputError(
                f"cannot read {self._stream.name} as {'Parquet' if self._is_parquet else 'Arrow'}: "
                f"{first_line_of(error)}"
            ) from None

    def _columns_among(self, names: list[str]) -> list[str]:
        """With none that is wanted, all, for a message to list."""
        return [name for name in names if name.strip().casefold() in self._wanted] or names

    def _parquet_batches(self) -> Iterator[Any]:
        parquet = import_for(str(self._stream.name), "pyarrow.parquet", "pyarrow")
        # Without a buffer's size, it would read a whole row group at once.
        file = parquet.ParquetFile(self._stream.bytes, buffer_size=1 << 20, pre_buffer=False)
        columns = self._columns_among(file.schema_arrow.names)
        yield from file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)

    def _arrow_batches(self) -> Iterator[Any]:
        """The datasets library writes the form for streams, and pandas that for files."""
        try:
            file = self._arrow.ipc.open_file(self._stream.bytes)
            batches = map(file.get_batch, range(file.num_record_batches))
        except (self._arrow.ArrowInvalid, OSError):
            if self._stream.bytes.seekable():
                self._stream.bytes.seek(0)
            batches = self._arrow.ipc.open_stream(self._stream.bytes)
        for batch in batches:
            batch.validate(full=True)
            yield batch.select(self._columns_among(batch.schema.names))

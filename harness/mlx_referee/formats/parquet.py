"""Reads the rows of a Parquet file, which is how Hugging Face serves data sets."""

from collections.abc import Callable, Iterator
from pathlib import Path

from mlx_referee.errors import DocumentError
from mlx_referee.formats.parsing import FileRow
from mlx_referee.formats.text import read_bytes

SUFFIX = ".parquet"
_BATCH_ROWS = 64


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX


def parquet_rows(path: Path, max_bytes: int, wanted: Callable[[str], object]) -> Iterator[FileRow]:
    """Yield the `wanted` columns of each row. `max_bytes` also limits the unpacked size."""
    content = read_bytes(path, max_bytes)
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise DocumentError(
            path,
            "is a Parquet file, and reading one needs the `parquet` extra."
            " Run `pip install pyarrow` where the referee is installed.",
        ) from None
    number = 0
    unpacked = 0
    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(content))
        columns = [name for name in file.schema_arrow.names if wanted(name)]
        for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
            unpacked += batch.nbytes + batch.num_rows
            if unpacked > max_bytes:
                raise DocumentError(path, f"unpacks to over {max_bytes:,} bytes. Use fewer rows.")
            for row in batch.to_pylist():
                number += 1
                yield FileRow(f"row {number}", row)
    except (pyarrow.ArrowException, OSError, ValueError):  # their messages may quote a cell
        raise DocumentError(path, "is not a whole Parquet file. Download it again.") from None

"""Reads Parquet through pyarrow, within the same size limits as text files."""

from scaffolding.apps.evaluation.datasets.columns import ColumnOverrides
from scaffolding.apps.evaluation.datasets.decoding import MAX_LINES
from scaffolding.apps.evaluation.datasets.table import QuestionFileError, Table
from scaffolding.extras import needs_extra
from scaffolding.workers.common.files import MAX_BYTES


def read_parquet(data: bytes, overrides: ColumnOverrides) -> Table:
    with needs_extra("parquet", "Reading Parquet"):
        import pyarrow
        import pyarrow.parquet

    table, size = Table(unit="row"), 0
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        if file.metadata.num_rows > MAX_LINES:
            raise QuestionFileError(f"it has more than the limit of {MAX_LINES:,} rows. Split it.")
        stored = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
        _check(stored)
        columns = overrides.resolve(file.schema_arrow.names)
        names = list(dict.fromkeys(name for role in vars(columns).values() for name in role))
        # Dictionary encoding stores a repeated value once, so a single row can unpack to the whole stored size. The
        # batch size keeps even that case within the limit.
        for batch in file.iter_batches(min(4096, MAX_BYTES // max(1, stored)), columns=names):
            _check(size := size + batch.nbytes)
            table.rows.extend(enumerate(batch.to_pylist(), len(table.rows) + 1))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise QuestionFileError(
            f"it is a damaged or incomplete Parquet file ({error}). Fetch or save it again."
        ) from None
    return table


def _check(size: int) -> None:
    if size > MAX_BYTES:
        raise QuestionFileError(f"it holds more than the limit of {MAX_BYTES // 2**20} MiB once unpacked. Split it.")

"""Reads Parquet files. Importing this module imports pyarrow, which is slow."""

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.data.checksummed_file import ChecksummedFile
from orchestrator.data.columnar import check_unique_columns
from orchestrator.data.rows import NumberedValues, ParseError
from orchestrator.errors import JobError

_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 18  # without a buffer, pyarrow reads a whole row group at once


def read_parquet(file: ChecksummedFile) -> NumberedValues:
    try:
        with (
            file.open_stream() as stream,
            pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False) as parquet_file,
        ):
            check_unique_columns(parquet_file.schema_arrow.names, file.name)
            schema = pa.schema([_replace_temporal_types(column) for column in parquet_file.schema_arrow])
            row_number = 0
            for batch in parquet_file.iter_batches(_BATCH_ROWS, use_threads=False):
                for record in _convert_batch(batch, schema):
                    row_number += 1
                    yield row_number, record
    except (pa.ArrowException, OSError) as error:
        raise JobError(f"{file.name} cannot be read as Parquet. Export or copy it again. {error}") from None


def _convert_batch(batch: pa.RecordBatch, schema: pa.Schema) -> list[Any]:
    """Return a dict for each row. If the conversion fails, retry each row, so that only invalid rows fail."""
    try:
        return (batch if batch.schema == schema else batch.cast(schema)).to_pylist()
    except (ValueError, OverflowError) as error:
        if len(batch) == 1:
            return [ParseError(f"has a value that cannot be read: {error}")]
        return [record for index in range(len(batch)) for record in _convert_batch(batch.slice(index, 1), schema)]


def _replace_temporal_types(column: pa.Field) -> pa.Field:
    """Replace temporal types by strings: Python's datetime holds neither nanoseconds nor years after 9999."""
    data_type = column.type
    if pa.types.is_temporal(data_type):
        data_type = pa.string()
    elif pa.types.is_struct(data_type):
        data_type = pa.struct([_replace_temporal_types(member) for member in data_type])
    elif pa.types.is_map(data_type):
        data_type = pa.map_(_replace_temporal_types(data_type.key_field), _replace_temporal_types(data_type.item_field))
    elif pa.types.is_list(data_type):
        data_type = pa.list_(_replace_temporal_types(data_type.value_field))
    elif pa.types.is_large_list(data_type):
        data_type = pa.large_list(_replace_temporal_types(data_type.value_field))
    return column.with_type(data_type)

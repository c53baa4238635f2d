"""Splits objects that hold many rows (DataFrames, Arrow tables, dicts of columns, pandas' JSON) into records."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from orchestrator.errors import JobError

Record = dict[Any, Any]

_ARROW_BATCH_ROWS = 128


def iterate_records(data: Any) -> Iterable[Any]:
    """Return one item for each row of `data`. Iterating over a table directly would yield its columns."""
    if hasattr(data, "itertuples"):  # pandas
        column_names = list(data.columns)
        check_unique_columns(column_names, "the DataFrame")
        return (dict(zip(column_names, values, strict=True)) for values in data.itertuples(index=False, name=None))
    if hasattr(data, "iter_rows") and hasattr(data, "schema"):  # polars
        return data.iter_rows(named=True)
    if hasattr(data, "to_pylist"):  # an Arrow table, record batch or array
        check_unique_columns(getattr(data, "column_names", ()), "the Arrow table")
        return _iterate_arrow_records(data)
    if isinstance(data, Mapping):
        records = split_pandas_envelope(data) or split_columns(data)
        if records is not None:
            return records
    if isinstance(data, str | bytes | Mapping) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise JobError(
            "Expected a list of prompts or rows, a DataFrame, or a dict of columns of equal length, "
            f"but got one {type(data).__name__}. Put it in a list if it is one row."
        )
    return data


def split_columns(columns: Mapping[Any, Any]) -> list[Record] | None:
    """Transpose `{name: [value, ...]}` or `{name: {index: value}}`. Return None if `columns` has neither shape."""
    if not columns:
        return None
    if all(isinstance(column, Mapping) for column in columns.values()):
        row_keys = next(iter(columns.values())).keys()
        if any(column.keys() != row_keys for column in columns.values()):
            return None
        return [{name: column[key] for name, column in columns.items()} for key in row_keys]
    if not all(_is_column(name, column) for name, column in columns.items()):
        return None
    if len({len(column) for column in columns.values()}) > 1:
        return None
    value_iterables = [iterate_records(column) for column in columns.values()]
    return [dict(zip(columns, values, strict=True)) for values in zip(*value_iterables, strict=True)]


def split_pandas_envelope(document: Mapping[Any, Any]) -> list[Any] | None:
    """Return the records of pandas' `split` or `table` orientation, or None if `document` is neither."""
    data = document.get("data")
    if not isinstance(data, list):
        return None
    if document.keys() == {"schema", "data"} and isinstance(document["schema"], Mapping):
        return data
    column_names = document.get("columns")
    if not isinstance(column_names, list) or not document.keys() <= {"columns", "index", "data"}:
        return None
    if not all(isinstance(values, list) and len(values) == len(column_names) for values in data):
        return None
    column_names = [str(name) for name in column_names]
    check_unique_columns(column_names, "the table")
    return [dict(zip(column_names, values, strict=True)) for values in data]


def check_unique_columns(column_names: Sequence[Any], table_name: str) -> None:
    for name, count in Counter(column_names).items():
        if count > 1:
            raise JobError(f"{table_name} has several columns named {name!r}. Give each column a unique name.")


def _iterate_arrow_records(table: Any) -> Iterator[Any]:
    for offset in range(0, len(table), _ARROW_BATCH_ROWS):
        yield from table.slice(offset, _ARROW_BATCH_ROWS).to_pylist()


def _is_column(name: Any, values: Any) -> bool:
    """Return whether `values` has one item for each row, as opposed to being a single row's field."""
    if isinstance(values, str | bytes | Mapping) or hasattr(values, "column_names"):  # a DatasetDict's split
        return False
    if not (isinstance(values, Collection) or hasattr(values, "to_pylist")) or getattr(values, "ndim", 1) == 0:
        return False
    if str(name).lower() not in ("messages", "input_ids"):
        return True
    # These fields are lists in a single row, so their columns are lists of lists.
    return any(hasattr(value, "__len__") and not isinstance(value, Mapping) for value in values)

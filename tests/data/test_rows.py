"""Conversion of Python objects to rows, and prompt templates."""

import datetime
import decimal
import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from orchestrator.data.rows import MAX_NESTING_DEPTH, MAX_ROW_CHARS, InputRow, iterate_rows
from orchestrator.data.template import PromptTemplate, get_field
from orchestrator.errors import JobError, RowError

COLUMNS = {"id": [1, 2, 3], "prompt": ["a", "b", "c"]}


def make_row(**fields):
    return InputRow(index=1, line=2, fields=fields)


def make_nested_list(depth):
    value = "x"
    for _ in range(depth):
        value = [value]
    return value


def test_strings_and_mappings_are_converted_lazily():
    rows = iterate_rows(itertools.chain(["a", {"id": 7}], itertools.repeat("more")))
    assert [next(rows), next(rows)] == [InputRow(0, 1, {"prompt": "a"}), InputRow(1, 2, {"id": 7})]


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame(COLUMNS, index=["x", "y", "z"]),
        pa.table(COLUMNS),
        pa.record_batch(COLUMNS),
        COLUMNS,
        {"id": np.arange(1, 4), "prompt": pd.Series(COLUMNS["prompt"], index=[5, 6, 7])},
        {"id": pa.array(COLUMNS["id"]), "prompt": tuple(COLUMNS["prompt"])},
        pd.DataFrame(COLUMNS).to_dict(),
        pd.DataFrame(COLUMNS).to_dict("split"),
    ],
    ids=["pandas", "arrow_table", "arrow_batch", "lists", "arrays", "arrow_array", "to_dict", "to_dict_split"],
)
def test_table_yields_one_row_per_record(table):
    expected = [{"id": 1, "prompt": "a"}, {"id": 2, "prompt": "b"}, {"id": 3, "prompt": "c"}]
    assert [row.fields for row in iterate_rows(table)] == expected


def test_column_of_token_id_lists_yields_one_row_per_list():
    rows = iterate_rows({"input_ids": [[5, 6], [7]]})
    assert [row.fields for row in rows] == [{"input_ids": [5, 6]}, {"input_ids": [7]}]


def test_missing_dataframe_values_become_null():
    columns = {"count": pd.array([None], "Int64"), "time": pd.to_datetime([None]), "text": pd.array([None], "str")}
    (row,) = iterate_rows(pd.DataFrame(columns))
    assert (row.fields, row.error) == (dict.fromkeys(columns), None)


@pytest.mark.parametrize(
    "single_value",
    [
        "hello",
        b"hello",
        Path("rows.jsonl"),
        {"prompt": "hello"},
        {"input_ids": [5, 6]},
        {"messages": [{"role": "user", "content": "Hi"}]},
        {"id": [1, 2], "prompt": ["a"]},
    ],
)
def test_single_value_is_refused(single_value):
    with pytest.raises(JobError, match="Put it in a list"):
        iterate_rows(single_value)


def test_duplicate_dataframe_columns_are_refused():
    with pytest.raises(JobError, match="several columns named 'prompt'"):
        iterate_rows(pd.DataFrame([["a", "b"]], columns=["prompt", "prompt"]))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (float("nan"), None),
        (float("-inf"), "-Infinity"),
        (2**200, 2**200),
        ((1, {2: True}), [1, {"2": True}]),
        (np.arange(2), [0, 1]),
        (np.float32("nan"), None),
        (np.int64(3), 3),
        (decimal.Decimal("1.10"), "1.10"),
        (datetime.date(2024, 1, 2), "2024-01-02"),
        (b"text", "text"),
        (b"\xff", {"base64": "/w=="}),
        (make_nested_list(MAX_NESTING_DEPTH - 1), make_nested_list(MAX_NESTING_DEPTH - 1)),
    ],
)
def test_values_are_converted_to_strict_json(value, expected):
    (row,) = iterate_rows([{"value": value}])
    assert row.error is None
    assert json.dumps(row.fields, allow_nan=False) == json.dumps({"value": expected})


def test_invalid_value_fails_only_its_row_and_keeps_other_fields():
    cyclic_list = []
    cyclic_list.append(cyclic_list)
    exponential_list = "x" * 10_000
    for _ in range(40):
        exponential_list = [exponential_list, exponential_list]
    cases = [
        ("\ud83d", "surrogate"),
        (object(), "type object"),
        (10**5000, "digits"),
        (make_nested_list(MAX_NESTING_DEPTH), "nested deeper"),
        (cyclic_list, "nested deeper"),
        (exponential_list, "characters for a row"),
        ("x" * MAX_ROW_CHARS, "characters for a row"),
    ]
    *invalid_rows, valid_row = iterate_rows([{"id": 7, "value": value} for value, _ in cases] + ["valid"])
    for line_number, (row, (_, expected_error)) in enumerate(zip(invalid_rows, cases, strict=True), start=1):
        assert row.error.startswith(f"line {line_number} ")
        assert expected_error in row.error
        assert row.fields == {"id": 7}
    assert valid_row.error is None


def test_template_does_not_expand_field_values():
    template = PromptTemplate("{{{a}}} ${{HOME}} {b c} {a}")
    assert template.field_names == ("a", "b c")
    row = make_row(a="{b c}${x}", **{"b c": ["é", True]})
    assert template.render_row(row) == '{{b c}${x}} ${HOME} ["é", true] {b c}${x}'


@pytest.mark.parametrize("text", ["{", "a}", "{}", "{a{b}}", 'Reply as {"answer": 1}'])
def test_malformed_template_is_refused(text):
    with pytest.raises(JobError, match="literal brace"):
        PromptTemplate(text)


@pytest.mark.parametrize(
    ("text", "row", "expected_message"),
    [
        ("{prompt}", make_row(id=8), "line 2 has no field 'prompt'; its fields are: id"),
        ("{a.__class__}", make_row(a="x"), "line 2 has no field 'a.__class__'; its fields are: a"),
        ("{prompt}", make_row(prompt=None), "line 2 has null in its field 'prompt'"),
        ("constant", InputRow(0, 1, {}, "line 1 is invalid"), "line 1 is invalid"),
    ],
)
def test_render_error_names_line_and_cause(text, row, expected_message):
    with pytest.raises(RowError) as error_info:
        PromptTemplate(text).render_row(row)
    assert str(error_info.value) == expected_message


def test_get_field_prefers_exact_name_and_refuses_ambiguity():
    assert get_field(make_row(**{" Prompt ": 1}), "prompt") == 1
    assert get_field(make_row(Prompt=1, prompt=2), "prompt") == 2
    with pytest.raises(RowError, match="several fields"):
        get_field(make_row(Prompt=1, PROMPT=2), "prompt")

"""Reading input files in each format."""

import csv
import decimal
import io
import json
import os
import random
import subprocess
import sys
import tracemalloc

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.data import json_reader
from orchestrator.data.rows import MAX_ROW_CHARS
from orchestrator.data.source import open_input_source
from orchestrator.data.template import get_field
from orchestrator.errors import JobError


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(filename, content, required_fields=("prompt",)):
        path = tmp_path / filename
        if isinstance(content, pa.Table):
            pq.write_table(content, path, row_group_size=200)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_input_source(str(path), None, required_fields) as source:
            rows = list(source.iterate_rows())
            assert list(source.iterate_rows()) == rows
        assert [row.index for row in rows] == list(range(len(rows)))
        json.dumps([[row.fields, row.error] for row in rows], allow_nan=False, ensure_ascii=False).encode()
        return rows

    return read_rows


def list_prompts(rows):
    """Return each row's line number and prompt, or None as the prompt of an unreadable row."""
    return [(row.line, None if row.error else get_field(row, "prompt")) for row in rows]


@pytest.mark.parametrize("prefix", ["", "\ufeff"])
@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("a.txt", "\né\u2028x \n \n007"),
        ("a.JSONL", '\n{"prompt": "é\u2028x "}\n \n"007"'),
        ("a.json", '[\n{"prompt": "é\u2028x "},\n \n"007"]'),
        ("a.json", '\n{"prompt": "é\u2028x "}\n \n{"prompt":\n"007"}'),
        ("a.csv", "id,prompt\n1,é\u2028x \n,\n2,007"),
        ("a.csv", ' Prompt ;ID\n"é\u2028x ";1,5\n \n007;2\n\n'),
        ("a.csv", '"id", "prompt"\n1, "é\u2028x "\n\n2, 007'),
        ("a.tsv", "id\tprompt\t\n1\té\u2028x \t\n\n2\t007"),
    ],
)
def test_formats_accept_bom_blank_lines_and_any_line_break(read_rows, filename, content, prefix, line_break):
    rows = read_rows(filename, prefix + content.replace("\n", line_break))
    assert list_prompts(rows) == [(2, "é\u2028x "), (4, "007")]


@pytest.mark.parametrize("filename", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_empty_file_has_no_rows(read_rows, filename):
    assert read_rows(filename, "") == []


@pytest.mark.parametrize(
    ("encoding", "expected_error"), [("cp1252", "line 3 "), ("utf-16", "line 1 "), ("utf-16-le", "UTF-16")]
)
def test_non_utf8_encoding_is_refused(read_rows, encoding, expected_error):
    with pytest.raises(JobError, match=f"not UTF-8.*{expected_error}"):
        read_rows("a.csv", "prompt\nplain\ncafé\n".encode(encoding))


def test_invalid_json_line_fails_only_its_row(read_rows):
    lines = ['{"prompt": ', "[1]", "[" * 100_000, '"\\ud83d"', "1" * 5000, '{"prompt": "ok", "x": NaN, "y": 1e999}']
    *invalid_rows, valid_row = read_rows("a.jsonl", "\n".join(lines))
    for row, expected_error in zip(
        invalid_rows, ["not valid JSON", "type list", "nested deeper", "surrogate", "digits"], strict=True
    ):
        assert row.error.startswith(f"line {row.line} ") and expected_error in row.error
    assert valid_row.fields == {"prompt": "ok", "x": None, "y": "Infinity"}


def test_json_array_is_independent_of_chunk_size(read_rows, monkeypatch):
    items = [{"prompt": f'"]}},{index}', "n": [index * 1.5, 2**70, None]} for index in range(20)]
    for chunk_chars in range(1, 12):
        monkeypatch.setattr(json_reader, "CHUNK_CHARS", chunk_chars)
        *rows, number_row = read_rows("a.json", json.dumps([*items, 1234.5e10], indent=1))
        assert [(row.line, row.fields) for row in rows] == [(2 + 8 * index, item) for index, item in enumerate(items)]
        assert "type float" in number_row.error


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
@pytest.mark.parametrize("indent", [0, 2])
def test_pandas_json_orientations_yield_one_row_per_record(read_rows, orient, indent):
    frame = pd.DataFrame({"id": [7, 8], "prompt": ["a", "b"]})
    rows = read_rows("a.json", frame.to_json(orient=orient, indent=indent))
    assert [(row.fields["id"], row.fields["prompt"]) for row in rows] == [(7, "a"), (8, "b")]


@pytest.mark.parametrize(
    ("filename", "content", "expected"),
    [
        ("a.json", pd.DataFrame({"prompt": ["a", "b"]}).to_json(), [{"prompt": "a"}, {"prompt": "b"}]),
        ("a.jsonl", pd.DataFrame({"prompt": ["a", "b"]}).to_json(), [{"prompt": "a"}, {"prompt": "b"}]),
        ("a.json", '{"prompt": ["a", "b"]}', [{"prompt": "a"}, {"prompt": "b"}]),
        ("a.json", '{"input_ids": [[5], [6]]}', [{"input_ids": [5]}, {"input_ids": [6]}]),
        ("a.json", '{"input_ids": [5, 6]}', [{"input_ids": [5, 6]}]),
        ("a.json", '{"prompt": "a", "tags": ["x", "y"]}', [{"prompt": "a", "tags": ["x", "y"]}]),
        ("a.json", '[{"prompt": ["a", "b"]}]', [{"prompt": ["a", "b"]}]),
        ("a.jsonl", '{"prompt": ["a", "b"]}', [{"prompt": ["a", "b"]}]),
    ],
)
def test_single_json_object_is_split_only_if_it_holds_columns(read_rows, filename, content, expected):
    assert [row.fields for row in read_rows(filename, content)] == expected


def test_ambiguous_json_object_is_refused(read_rows):
    with pytest.raises(JobError, match=r"ambiguous.*'prompt' has several values"):
        read_rows("a.json", '{"title": "set 1", "prompt": ["a", "b"]}')


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("a.jsonl", '\ufeff{"prompt":"a"}\n'),
        ("a.json", '\ufeff{"prompt":"a"}\n'),
        ("a.txt", "\ufeffa\r\n"),
        ("a.csv", "\ufeffprompt\na\n"),
        ("a.csv", '\ufeff"id","prompt"\r\n1,a\r\n'),
        ("a.tsv", "prompt\tid\na\t1\n"),
    ],
)
def test_concatenated_files_yield_rows_of_both(read_rows, filename, content):
    assert [prompt for _, prompt in list_prompts(read_rows(filename, 2 * content))] == ["a", "a"]


def test_concatenated_csv_with_other_column_order_is_refused(read_rows):
    with pytest.raises(JobError, match="line 3 is another header"):
        read_rows("a.csv", "id,prompt\n1,a\nprompt,id\nb,2\n")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('["a", "b"]', ["a", "b"]),
        ('[\n  {"prompt": "a"},\n  {"prompt": "b"}\n]', ["a", "b"]),
        ('{\n  "prompt": {"0": "a", "1": "b"}\n}', ["a", "b"]),
        ("[MASK] is a city.\n[1] b", ["[MASK] is a city.", "[1] b"]),
    ],
)
def test_stdin_format_is_detected_from_content(monkeypatch, content, expected):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    with open_input_source("-", None, ["prompt"]) as source:
        assert [row.fields["prompt"] for row in source.iterate_rows()] == expected


@pytest.mark.parametrize("content", ['["a",\n{"b": }]', '["a"\n"b"]', '["a",\n"b"', '["a"]\n["b"]'])
def test_invalid_json_array_error_names_line(read_rows, content):
    with pytest.raises(JobError, match="line 2 "):
        read_rows("a.json", content)


@pytest.mark.parametrize("char_count", [MAX_ROW_CHARS, MAX_ROW_CHARS + 200_000])
def test_oversized_line_fails_only_its_row(read_rows, char_count):
    assert list_prompts(read_rows("a.txt", "x" * char_count + "\r\nnext")) == [(1, None), (2, "next")]


def test_oversized_json_array_item_is_refused(read_rows):
    with pytest.raises(JobError, match="line 1 is over the limit"):
        read_rows("a.json", '["' + "x" * (MAX_ROW_CHARS + 1))


@pytest.mark.parametrize("delimiter", ",;\t")
def test_csv_round_trip(read_rows, delimiter):
    rng = random.Random(0)
    fragments = ["a", " ", '"', "\n", "\r\n", ", ", "; ", "é", "\u2028", "{x}", "\0"]
    rows = [{"ID": f"{index:03}", "prompt": "".join(rng.choices(fragments, k=6))} for index in range(500)]
    rows.append({"ID": "long", "prompt": "x" * 200_000})
    text = io.StringIO()
    writer = csv.DictWriter(text, ["ID", "prompt"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    assert [row.fields for row in read_rows("a.csv", text.getvalue())] == rows


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Prompts, March 2024\nid,prompt\n1,a", [(3, "a")]),
        ("sep=;\n\nid;prompt\n1;a, b", [(4, "a, b")]),
        ('"row\nid",prompt\n1,a', [(3, "a")]),
        ('prompt\nHello, you; all\n""\n"a\nb"', [(2, "Hello, you; all"), (3, ""), (4, "a\nb")]),
        ("id,prompt\n1,a,b\n2,c,,", [(2, None), (3, "c")]),
        ('id,prompt\n1,5" disk\n2,b', [(2, '5" disk'), (3, "b")]),
        ('id,prompt\n1,"a\n2,b\n3,c', [(2, None), (3, "b"), (4, "c")]),
        ('id,prompt\n1,"a\n2,b\n3,"c\nd"\n4,e', [(2, None), (3, "b"), (4, "c\nd"), (6, "e")]),
        ('id,prompt\n1,"a\n2,b\n3,12"\n4,d', [(2, None), (3, "b"), (4, '12"'), (5, "d")]),
        ('id,prompt\n1,"a\n2,b,extra\n3,c\n4,12"', [(2, None), (3, None), (4, "c"), (5, '12"')]),
        ('id\tprompt\n1\t"Hi," I said\n2\t"One\n3\ttwo"', [(2, '"Hi," I said'), (3, '"One'), (4, 'two"')]),
    ],
)
def test_csv_titles_and_unbalanced_quotes(read_rows, content, expected):
    assert list_prompts(read_rows("a.csv", content)) == expected


def test_unbalanced_quotes_on_every_line_take_linear_time(read_rows):
    assert len(read_rows("a.csv", "id,prompt\n" + 'x","y\n' * 10_000)) == 10_000


@pytest.mark.parametrize(("header", "cell_prefix"), [("prompt", ""), ("id,prompt", "1,")])
def test_ambiguous_multiline_cell_is_kept_with_warning(read_rows, caplog, header, cell_prefix):
    cell = "Add:\nfirst 1,000\nthen 2,000"
    assert list_prompts(read_rows("a.csv", f'{header}\n{cell_prefix}"{cell}"\n')) == [(2, cell)]
    assert caplog.text.count("lines 2 to 4") == 1


def test_unnamed_columns_are_kept(read_rows):
    assert read_rows("a.csv", ",prompt,\n0,a,")[0].fields == {"column 1": "0", "prompt": "a"}


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("id;question\n1;a, b, c", "no header with 'prompt'.*line 1 has the fields: id, question"),
        ("Title\nid,question\n1,a", "line 2 has the fields: id, question"),
        ("Prompt\nid,prompt\n1,a", "two possible headers"),
        ("id,kind\n1,answer\n2,prompt\n3,answer", "two possible headers"),
        ("id,prompt,id\n1,a,2", "several columns named 'id'"),
    ],
)
def test_missing_or_ambiguous_csv_header_is_refused(read_rows, content, expected_message):
    with pytest.raises(JobError, match=expected_message):
        read_rows("a.csv", content)


def test_parquet_values_are_converted_to_json(read_rows):
    table = pa.table(
        {
            "id": ["007"],
            "at": pa.array([1], pa.timestamp("ns")),
            "events": pa.array([[{"on": 1}]], pa.list_(pa.struct([("on", pa.date32())]))),
            "price": [decimal.Decimal("1.10")],
            "score": [float("nan")],
            "count": pa.array([2**64 - 1], pa.uint64()),
        }
    )
    assert read_rows("a.parquet", table)[0].fields == {
        "id": "007",
        "at": "1970-01-01 00:00:00.000000001",
        "events": [{"on": "1970-01-02"}],
        "price": "1.10",
        "score": None,
        "count": 2**64 - 1,
    }


def test_invalid_parquet_value_fails_only_its_row(read_rows):
    texts = pa.array([b"\xff" if index == 300 else str(index).encode() for index in range(500)]).view(pa.string())
    expected = [(index + 1, None if index == 300 else str(index)) for index in range(500)]
    assert list_prompts(read_rows("a.parquet", pa.table({"prompt": texts}))) == expected


def test_unreadable_files_are_refused(read_rows, tmp_path):
    with pytest.raises(JobError, match="cannot be read as Parquet"):
        read_rows("a.parquet", "id,prompt\n")
    with pytest.raises(JobError, match="one JSON array"):
        read_rows("a.jsonl", '[\n"a",\n"b"\n]')
    with pytest.raises(JobError, match="does not end in one of"):
        read_rows("a.xlsx", "")
    with pytest.raises(JobError, match="No such file"):
        open_input_source(str(tmp_path / "missing.txt"), None, ())


@pytest.mark.parametrize("filename", ["a.txt", "a.parquet"])
def test_content_change_is_detected_and_mtime_change_is_ignored(read_rows, tmp_path, filename):
    read_rows(filename, "first" if filename == "a.txt" else pa.table({"prompt": ["first"]}))
    path = tmp_path / filename
    with open_input_source(str(path), None, ()) as source:
        os.utime(path, (1, 1))
        assert list_prompts(source.iterate_rows()) == [(1, "first")]
        path.write_bytes(path.read_bytes().replace(b"first", b"other"))
        with pytest.raises(JobError, match="changed while the job was reading it"):
            list(source.iterate_rows())


def test_digest_depends_on_content_and_format(tmp_path):
    def compute_digest(filename, content):
        (tmp_path / filename).write_text(content)
        with open_input_source(str(tmp_path / filename), None, ()) as source:
            return source.digest

    assert compute_digest("a.txt", '"x"') == compute_digest("b.txt", '"x"')
    assert len({compute_digest("a.txt", '"x"'), compute_digest("a.txt", '"y"'), compute_digest("a.jsonl", '"x"')}) == 3
    assert open_input_source(None, ["a", "b"], ()).digest != open_input_source(None, ["ab"], ()).digest


@pytest.mark.parametrize(("lines", "expected"), [("a\n{b}\n", ["a", "{b}"]), ('\n{"prompt": "a"}\n"b"', ["a", "b"])])
def test_stdin_can_be_read_twice_without_importing_pyarrow(lines, expected):
    script = """
import json, sys
import orchestrator.storage.output_directory, orchestrator.job.metrics
from orchestrator.data.source import open_input_source
with open_input_source("-", None, ["prompt"]) as source:
    print(json.dumps([row.fields["prompt"] for _ in range(2) for row in source.iterate_rows()]))
assert not {"pyarrow", "sacrebleu"} & set(sys.modules)
"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", script], input=lines.encode())) == expected * 2


@pytest.mark.parametrize(
    ("filename", "prefix", "suffix"), [("a.json", "[", "]"), ("a.txt", "", ""), ("a.csv", "prompt,\n", "")]
)
def test_rows_are_streamed_in_bounded_memory(tmp_path, filename, prefix, suffix):
    (tmp_path / filename).write_text(prefix + f'"{"x" * 2000}",\n' * 2000 + suffix)
    tracemalloc.start()
    try:
        with open_input_source(str(tmp_path / filename), None, ["prompt"]) as source:
            assert sum(row.error is None for row in source.iterate_rows()) == 2000
        assert tracemalloc.get_traced_memory()[1] < 1_500_000
    finally:
        tracemalloc.stop()

"""Each way of keeping rows gives the prompts that a clean JSONL file gives."""

import base64
import datetime
import gzip
import json
import sys
import zipfile

import openpyxl
import pandas as pd
import pyarrow
import pytest

from tests.bulk.test_inputs import PNG, prompts, read, read_job
from tokenpace.tasks.bulk import BulkError, Job
from tokenpace.tasks.bulk.reading import records

ROWS = [
    {"id": 1, "title": "Fähre €", "text": 'say "hi",\nthen go', "count": 3, "day": "2024-03-04"},
    {"id": 2, "title": None, "text": "NA", "count": 12, "day": "2024-11-25"},
]
TEMPLATE = "{title}|{text}|{count}|{day}"
PROMPTS = {"1": 'Fähre €|say "hi",\nthen go|3|2024-03-04', "2": "|NA|12|2024-11-25"}
FRAME = pd.DataFrame(ROWS).assign(day=lambda rows: pd.to_datetime(rows.day))
WAV, MP4 = b"RIFF\x24\0\0\0WAVEfmt " + bytes(20), b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom"


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)


def parts(row):
    """A file as its type and bytes."""
    return [
        part.get("text") or (part["inline_data"]["mime_type"], base64.urlsafe_b64decode(part["inline_data"]["data"]))
        for part in row.contents[0]["parts"]
    ]


SAVERS = {
    "clean.jsonl": lambda path: path.write_text(jsonl(ROWS)),
    "nan.jsonl": lambda path: path.write_text(jsonl(ROWS).replace("null", "NaN")),
    "packed.jsonl.gz": lambda path: path.write_bytes(gzip.compress(jsonl(ROWS).encode("utf-8-sig"))),
    "array.json": lambda path: path.write_text(json.dumps(ROWS, indent=2).replace("null", "NaN"), "utf-16"),
    "packed.csv.gz": lambda path: FRAME.to_csv(path),
    "float-ids.csv": lambda path: FRAME.astype({"id": float}).to_csv(path, index=False),
    "float-ids.jsonl": lambda path: path.write_text(jsonl(row | {"id": float(row["id"])} for row in ROWS)),
    "unicode.txt": lambda path: FRAME.to_csv(path, sep="\t", encoding="utf-16", lineterminator="\r\n"),
    "windows-1252.csv": lambda path: FRAME.to_csv(path, sep=";", encoding="cp1252"),
    "groups.parquet": lambda path: (
        FRAME.astype({"id": float}).rename(columns=str.upper).to_parquet(path, row_group_size=1)
    ),
    "no-ending": lambda path: FRAME.to_parquet(path),
    "titled.xlsx": lambda path: FRAME.rename(columns=str.title).to_excel(path, startrow=3, startcol=2),
}


@pytest.mark.parametrize("name", SAVERS)
def test_each_format_gives_the_same_keys_and_prompts(tmp_path, name):
    SAVERS[name](tmp_path / name)
    encoding = "windows-1252" if "1252" in name else None
    assert prompts(tmp_path / name, template=TEMPLATE, encoding=encoding) == PROMPTS


@pytest.mark.parametrize(
    "given",
    [
        lambda: FRAME,
        lambda: FRAME.convert_dtypes().set_index("id"),
        lambda: FRAME.itertuples(),
        lambda: (row for _, row in FRAME.iterrows()),
        lambda: ROWS,
        lambda: iter(ROWS),
    ],
)
def test_rows_from_python_give_the_same_and_can_be_read_again(tmp_path, given):
    job = Job(given(), tmp_path / "out.jsonl", template=TEMPLATE)
    for _ in range(2):
        assert {key: row.contents for key, row in read_job(job)[0].items()} == PROMPTS


def test_an_array_is_read_across_any_window(tmp_path, monkeypatch):
    items = [{"key": "a", "prompt": "], [{"}, 12345.678e-3, {"key": "b", "prompt": "x" * 50}]
    for size in range(1, 40):
        monkeypatch.setattr(records, "_CHUNK", size)
        rows, problems = read(tmp_path / "in.json", json.dumps(items))
        assert (list(rows), problems) == (["a", "b"], ["line 2: not a JSON object"])


@pytest.mark.parametrize("missing", [float("nan"), None, pd.NA, pd.NaT])
def test_a_missing_value_is_no_prompt_and_no_key(tmp_path, missing):
    given = [{"id": 1, "text": "real"}, {"id": 2, "text": missing}, {"id": missing, "text": "b"}]
    rows, problems = read_job(Job(given, tmp_path / "out.jsonl", template="Summarise: {text}"))
    assert list(rows) == ["1"]
    assert problems == ["line 2, key '2': nothing in 'text'", "line 3: the key in 'id' is missing"]


def test_any_header_can_be_a_field_and_dots_lead_inside(tmp_path):
    header = "id,Author's name,Price: USD,@type,doc.title,Größe\n1,a,b,c,d,e\n"
    template = "{Author's name} {Price: USD} {@type} {doc.title} {GRÖSSE} {{@type}} {'x': 1} {topic: string} {...}"
    assert prompts(tmp_path / "in.csv", header, template=template) == {
        "1": "a b c d e {@type} {'x': 1} {topic: string} {...}"
    }
    row = {"id": 1, "meta": {"title": "T", "a.b": {"c": 5}}, "tags": ["x", "y"]}
    pd.DataFrame([row]).to_parquet(tmp_path / "in.parquet")
    for name, data in (("in.jsonl", json.dumps(row)), ("in.parquet", None)):
        found = prompts(tmp_path / name, data, template="{meta.title} {meta.a.b.c} {tags.1} {tags}")
        assert found == {"1": 'T 5 y ["x", "y"]'}


@pytest.mark.parametrize(
    ("ids", "answered", "keys"),
    [
        (["1.0", "3.0"], [], ["1", "3"]),
        (["1.0", "3.0"], ["1.0"], ["1.0", "3.0"]),
        (["1.0", "1.1"], [], ["1.0", "1.1"]),
        (["1.0", "1.1"], ["1"], ["1", "1.1"]),
        (["1.0", "1"], [], ["1.0", "1"]),
    ],
)
def test_a_whole_float_id_loses_its_point_unless_that_would_change_what_it_names(tmp_path, ids, answered, keys):
    failed = {"error": {}, "fingerprint": "", "task_id": ""}
    (tmp_path / "out.jsonl").write_text(jsonl({"key": key} | failed for key in answered))
    assert list(prompts(tmp_path / "in.csv", "id,prompt\n" + "".join(f"{each},p\n" for each in ids))) == keys


@pytest.mark.parametrize("field", ["{meta.titel}", "{meta['title']}", '{meta["title"]}', "{@id}", "{text:>9}", "{0}"])
def test_a_placeholder_that_names_no_field_is_an_error(tmp_path, field):
    with pytest.raises(BulkError, match="no field"):
        read(tmp_path / "in.jsonl", '{"text": "t", "meta": {"title": "T"}}', template="{text} " + field)


def test_a_padded_cell_is_text_and_a_json_file_is_never_a_table(tmp_path):
    assert prompts(tmp_path / "in.csv", "id,prompt\n1,a\0\n") == {"1": "a\0"}
    with pytest.raises(BulkError, match="line 1: not JSON"):
        read(tmp_path / "in.json", '// rows\n[{"prompt": "a"}]')


def test_a_row_of_totals_is_not_sent(tmp_path):
    assert list(read(tmp_path / "in.csv", "id,title,amount\n1,a,5\nTotal,,5\n", template="{amount}")[0]) == ["1"]
    assert prompts(tmp_path / "in.csv", "id,word,count,note\n,,,\n1,sum,5,\n", template="{word}") == {"1": "sum"}
    table = "id,title,amount\n1,Total,5\nTotal,of what,2\nTotal,,7\n"
    rows, problems = read(tmp_path / "in.csv", table, template="{title} {amount}")
    assert (
        list(rows) == ["1", "Total"] and len(problems) == 1 and "line 4: this looks like a row of totals" in problems[0]
    )


def test_the_sheet_with_the_fields_is_found_and_rivals_are_named(tmp_path):
    path, day = tmp_path / "in.xlsx", datetime.datetime(2024, 3, 4, 9, 30)
    rows = [[], ["Report"], [], ["id", "prompt"], [7, "one"], [], [8, "#N/A"]]
    workbook(path, Notes=[["read me"]], Data=rows)
    found, problems = read(path)
    assert (list(found), problems) == (["7"], ["line 7, key '8': nothing in 'prompt'"])
    workbook(path, Data=rows, Late=[["id", "prompt"], [9, day]])
    with pytest.raises(BulkError, match="any of 'Data', 'Late'; name one with --sheet"):
        read(path)
    assert prompts(path, sheet="late") == {"9": "2024-03-04 09:30:00"}
    with pytest.raises(BulkError, match="no sheet 'Dta'"):
        read(path, sheet="Dta")
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        archive.writestr("rows.csv", "prompt\na\n")
    with pytest.raises(BulkError, match="a ZIP file"):
        read(tmp_path / "rows.zip")


@pytest.mark.parametrize(("name", "module"), [("groups.parquet", "pyarrow"), ("titled.xlsx", "python_calamine")])
def test_a_missing_reader_names_the_extra(tmp_path, monkeypatch, name, module):
    SAVERS[name](tmp_path / name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(BulkError, match=r"tokenpace\[tables\]"):
        read(tmp_path / name, template=TEMPLATE)


def test_shards_as_files_a_pattern_or_a_folder(tmp_path):
    (folder := tmp_path / "shards").mkdir()
    (folder / "part-0.jsonl").write_text(jsonl(ROWS[:1]))
    FRAME[1:].to_csv(folder / "part-1.csv.gz")
    (folder / "part-2.json").write_text(json.dumps(ROWS[:1]))
    (folder / "_SUCCESS").touch()
    (folder / "README.md").write_text("About these rows")
    (output := folder / "part-out.jsonl").touch()
    files = [folder / name for name in ("part-0.jsonl", "part-1.csv.gz", "part-2.json")]
    for given in (folder, folder / "part-*", files, [*files, files[0]], iter(files)):
        rows, problems = read_job(Job(given, output, template=TEMPLATE))
        assert {key: row.contents for key, row in rows.items()} == PROMPTS
        assert problems == [f"{files[2]}, line 1: duplicate key '1', also on line 1 of {files[0]}"]


def test_a_folder_of_documents_takes_media_but_no_file_of_rows(tmp_path):
    (folder := tmp_path / "docs").mkdir()
    files = {"a.png": PNG, "b.wav": WAV, "c.mp4": MP4, "d.csv": b"x,y\n1,2\n", "e.json": b'{"text": "t"}'}
    for name, data in (files | {"f.jsonl": b'{"text": "t"}\n', "g.txt": b"BMW caf\xe9"}).items():
        (folder / name).write_bytes(data)
    rows, problems = read(folder, template="Describe {text}")
    assert [parts(rows[name]) for name in ("a.png", "b.wav", "c.mp4")] == [
        ["Describe ", each] for each in (("image/png", PNG), ("audio/wav", WAV), ("video/mp4", MP4))
    ]
    assert [rows[name].contents for name in ("d.csv", "e.json")] == ["Describe x,y\n1,2\n", 'Describe {"text": "t"}']
    assert len(problems) == 2 and "holds rows" in problems[0] and "--encoding" in problems[1]
    assert read(folder, encoding="latin1")[0]["g.txt"].contents == "BMW café"


def test_attachments_come_from_the_inputs_folder_alone(tmp_path):
    (folder := tmp_path / "data" / "img").mkdir(parents=True)
    (folder / "a.png").write_bytes(PNG)
    (secret := tmp_path / "data-private.txt").write_text("secret")
    (folder / "link.txt").symlink_to(secret)
    outside = {"up": "../data-private.txt", "absolute": str(secret), "link": "img/link.txt"}
    names = {
        "a": "img/a.png",
        "windows": "img\\a.png",
        "two": ["img/a.png"] * 2,
        "gone": "b.png",
        "none": None,
    } | outside
    path, data = folder.parent / "in.jsonl", jsonl({"id": key, "file": name} for key, name in names.items())
    rows, problems = read(path, data, template="Describe.", attach="file")
    image = ("image/png", PNG)
    assert {key: parts(row) for key, row in rows.items()} == {
        "a": [image, "\n\nDescribe."],
        "windows": [image, "\n\nDescribe."],
        "two": [image, image, "\n\nDescribe."],
    }
    assert ["--allow-outside" in problem for problem in problems] == [False, False, True, True, True]
    rows, _ = read(path, template="{id}: {file}!", attach=["file"], allow_outside=True)
    assert [rows[key].contents for key in outside] == [f"{key}: secret!" for key in outside]
    assert parts(rows["a"]) == ["a: ", image, "!"]


def test_keys_and_fingerprints_are_those_of_the_first_release(tmp_path):
    """Were they to change, a half-done run would be paid for again."""
    template = "{title}: {Text} {topic: string}"
    rows, _ = read(tmp_path / "in.csv", "title,text,request\n,b,c\n", template=template)
    line = '{"ID": 1, "title": null, "Text": [1.0, {"é": true}]}'
    rows |= read(tmp_path / "in.jsonl", line, template=template)[0]
    assert {key: row.fingerprint for key, row in rows.items()} == {
        "dd5b52cc5943d54f2d4b30da": "aa804f4d477c0ca89f7e2bf8",
        "4f7ae41b84d25a5e5c296724": "5415f6ac9bd5198ea0d85de2",
    }


def test_a_failed_formula_or_an_invisible_text_is_no_prompt(tmp_path):
    cells = ["#N/A", " #DIV/0! ", "#NAME?", "\u200b\ufeff", "NA", "null", "#N/A means not available", "#1"]
    table = "id,text\n" + "".join(f"{number},{cell}\n" for number, cell in enumerate(cells))
    rows, problems = read(tmp_path / "in.csv", table, template="{text}")
    assert [row.contents for row in rows.values()] == cells[4:] and len(problems) == 4


@pytest.mark.parametrize("name", ["dataset_info.json", "SHA256SUMS", "a.jsonl.crc", "metadata.yaml"])
def test_what_describes_shards_is_not_sent(tmp_path, name):
    (folder := tmp_path / "shards").mkdir()
    (folder / "a.jsonl").write_text(jsonl(ROWS))
    (folder / name).write_text('{"rows": 2}')
    rows, problems = read(folder, template=TEMPLATE)
    assert ({key: row.contents for key, row in rows.items()}, problems) == (PROMPTS, [])


def test_an_arrow_table_a_frame_and_parquet_give_the_same_prompts(tmp_path):
    frame = FRAME.assign(took=pd.to_timedelta([1, 90_000], "s"))
    frame.to_parquet(tmp_path / "in.parquet")
    for given in (frame, pyarrow.Table.from_pandas(frame), tmp_path / "in.parquet"):
        rows, _ = read_job(Job(given, tmp_path / "out.jsonl", template=TEMPLATE + "|{took}"))
        assert [row.contents for row in rows.values()] == [f"{PROMPTS['1']}|0:00:01", f"{PROMPTS['2']}|1 day, 1:00:00"]


def test_utf_32_is_called_that(tmp_path):
    with pytest.raises(BulkError, match="this is UTF-32"):
        read(tmp_path / "in.csv", "id,text\n1,a\n".encode("utf-32"), template="{text}")

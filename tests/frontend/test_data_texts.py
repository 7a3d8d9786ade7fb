import sys

import numpy as np
import pytest

from cimc.data.dataset import load_data
from cimc.data.text_tables import read_rows
from cimc.errors import CimcError
from cimc.inputs.preprocessing import Preprocessing, Tokenizer
from cimc.inputs.specs import InputSpec
from cimc.torch_files.file_kinds import identify


def preprocessing(classes=("negative", "positive"), **settings):
    tokenizers = pytest.importorskip("tokenizers")
    pytest.importorskip("transformers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "good": 1, "bad": 2, "film": 3, "_": 9}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return Preprocessing(tokenizer=Tokenizer(definition=tokenizer.to_str(), pad_id=9, **settings), classes=classes)


def specs(length, names=("input_ids", "attention_mask"), **fields):
    return [InputSpec(name=name, dtype="int64", shape=(1, length), **fields) for name in names]


def write(folder, name, text):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.tsv", 'sentence\tlabel\n"good, film\t1\nbad\t0'),
        ("windows.TSV", '\ufeffSentence\tLabel\r\n"good, film\t1\r\n\r\nbad\t0\r\n\t\r\n'),
        ("pandas.tsv", '\tlabel\ttext\n0\t1\t"""good, film"\n1\t0\tbad\n'),
        ("spreadsheet.txt", 'text\tlabel\n"good, film\t1\nbad\t0\n'),
        ("plain.csv", 'review,label\n"""good, film",1\nbad, 0\n'),
        ("title.csv", 'Reviews;\n;\ntext;label\n"""good, film";1\nbad;0\n'),
    ],
)
def test_tables_as_people_save_them(name, text, tmp_path):
    rows = read_rows(write(tmp_path, name, text))
    assert [(row.texts, row.label) for row in rows] == [(('"good, film',), "1"), (("bad",), "0")]


def test_padding_and_truncation(tmp_path):
    files = [
        write(tmp_path, "a.tsv", "text\tlabel\ngood film good film\tPositive\n"),
        write(tmp_path, "b.csv", "text,label\nbad,0\n"),
    ]
    (ids, mask), y = load_data(files, specs(3), preprocessing()).batch(np.arange(2))
    assert (ids.tolist(), mask.tolist(), y.tolist()) == ([[1, 3, 1], [2, 9, 9]], [[1, 1, 1], [1, 0, 0]], [1, 0])
    free = load_data(files, specs(3, free={1: (2, None)}), preprocessing())
    assert [free.batch(np.array([index]))[0][0].tolist() for index in (0, 1)] == [[[1, 3, 1, 3]], [[2, 9]]]


def test_pairs_and_scores(tmp_path):
    file = write(tmp_path, "a.tsv", "sentence1\tsentence2\tlabel\ngood\tbad film\t0.5\n")
    data = load_data([file], specs(3, ("input_ids", "token_type_ids")), preprocessing(classes=()))
    assert (data.inputs["token_type_ids"].tolist(), data.labels.tolist()) == ([[0, 1, 1]], [0.5])


def test_txt_is_lines_or_windows(tmp_path):
    file = write(tmp_path, "a.txt", "good film\n\nbad film bad bad\n")
    lines = load_data([file], None, preprocessing(max_length=3))
    assert (lines.inputs["input_ids"].tolist(), lines.labels) == ([[1, 3, 9], [2, 3, 2]], None)
    windows = load_data([file], None, preprocessing(classes=(), max_length=2, next_token=True))
    assert (windows.inputs["input_ids"].tolist(), windows.labels.tolist()) == ([[1, 3], [2, 3]], [[3, 2], [3, 2]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("text,label\n", "holds no text"),
        ("text,label\ncafé,1".encode("cp1252"), "not UTF-8"),
        ("good,1\n", "no column named"),
        ("a,b,label\ngood,bad,1\n", "which of the columns"),
        ("text,mood\ngood,1\n", "whether column mood"),
        ("text,label,label\ngood,1,0\n", "two columns"),
        ("text,label\ngood,film,1\n", "line 2 has 3 cells"),
        ('text,label\n"good,1\nbad,0\n', "close the quote"),
        ("text,label\ngood,1\nbad\n", "line 3 has no label"),
        ("text,label\ngood,postive\n", "did you mean positive"),
        ("text,label\ngood,-1\n", "line 2: label -1 is not one"),
    ],
)
def test_bad_tables(text, message, tmp_path):
    with pytest.raises(CimcError, match=message):
        load_data([write(tmp_path, "a.csv", text)], None, preprocessing())


@pytest.mark.parametrize("read", [read_rows, identify])
def test_a_path_that_cannot_be_opened(read, tmp_path):
    with pytest.raises(CimcError, match="cannot read"):
        read(tmp_path)


def test_text_that_does_not_suit_the_model(tmp_path, monkeypatch):
    file, known = write(tmp_path, "a.txt", "good"), preprocessing()
    with pytest.raises(CimcError, match="no tokenizer"):
        load_data([file], None, Preprocessing())
    with pytest.raises(CimcError, match="cannot fill input image"):
        load_data([file], specs(3, ("input_ids", "image")), known)
    with pytest.raises(CimcError, match="one window needs 129"):
        load_data([file], None, preprocessing(next_token=True))
    with pytest.raises(CimcError, match="other files do"):
        load_data([file, write(tmp_path, "b.csv", "text,label\nbad,0")], None, known)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(CimcError, match="pip install 'transformers"):
        load_data([file], None, known)


@pytest.mark.parametrize("closing", ["Total,2", "TOTAL:,3", "Total,", "Sum,=SUM(B2:B4)", "Total,2\nAverage,0.67"])
def test_a_closing_total_is_no_sample(closing, tmp_path):
    rows = read_rows(write(tmp_path, "a.csv", f"text,label\ngood,1\ntotal,0\nfine,1\n{closing}\n"))
    assert [row.texts[0] for row in rows] == ["good", "total", "fine"]


def test_a_last_sample_may_read_total(tmp_path):
    assert len(read_rows(write(tmp_path, "a.csv", "text,label\ngood,1\nfine,1\ntotal,0\n"))) == 3


def test_a_parquet_file_of_texts_reads_as_the_same_table_in_tsv(tmp_path):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    columns = {"idx": [0, 1], "sentence": ["good film", "bad film bad"], "label": [1, 0]}
    parquet.write_table(arrow.table(columns), tmp_path / "a.parquet")
    table = write(tmp_path, "a.tsv", "sentence\tlabel\ngood film\t1\nbad film bad\t0")
    for inputs, settings in ((specs(4), {}), (specs(2, ["input_ids"]), {"next_token": True})):
        ours, theirs = (
            load_data([path], inputs, preprocessing(**settings)) for path in (tmp_path / "a.parquet", table)
        )
        np.testing.assert_equal((ours.inputs, ours.labels), (theirs.inputs, theirs.labels))

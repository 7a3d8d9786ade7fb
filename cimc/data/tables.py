"""The columns of an Arrow table as a model's inputs and labels: numbers, arrays, tokens, texts or pictures."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cimc.data.array_files import LABEL_NAMES
from cimc.data.pictures import EmbeddedPicture, Picture, decode_pictures
from cimc.data.text_files import TOKEN_FIELDS, TextEncoder
from cimc.data.text_tables import ROW_NUMBER_COLUMNS, TEXT_COLUMNS
from cimc.errors import CimcError, suggest
from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputSpec

_IGNORED = -100  # the label of padding
_BOOKKEEPING = (*ROW_NUMBER_COLUMNS, "__index_level_0__")  # pandas adds the last


def read_table(
    table: pa.Table,
    specs: Sequence[InputSpec] | None,
    preprocessing: Preprocessing,
    folder: Path | None = None,
    parameters: Sequence[str] = (),
) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """A table's inputs by name, and its labels. Messages leave it to the caller to name the table.

    Args:
        table: one row a sample.
        specs: the model's inputs, where they are known.
        preprocessing: the model's tokenizer, picture processor and class names.
        folder: where the table's file lies. Pictures that it names by a path must lie there too.
        parameters: without `specs`, the arguments that the model's `forward` has.
    """
    columns = table.column_names
    if not table.num_rows:
        raise CimcError("it has no rows", "give a table with one row for each sample")
    if repeated := [name for name in columns if columns.count(name) > 1]:
        raise CimcError(f"it has two columns named {repeated[0]}", "keep one of them")
    known = [
        name for name in ([spec.name for spec in specs] if specs else parameters or TOKEN_FIELDS) if name != "labels"
    ]
    named = [name for name in known if name in columns]
    spare = [name for name in columns if name not in named and name.lower() not in _BOOKKEEPING]
    label = next((name for usual in (*LABEL_NAMES, "class") for name in spare if name.lower() == usual), None)
    if label is None and (likely := [name for name in spare if "label" in name.lower()]):
        raise CimcError(f"cannot tell whether column {likely[0]} is the label", "name it label, or remove it")
    spare = [name for name in spare if name != label]
    labels = None if label is None else _labels(table, label, preprocessing.classes)

    if "input_ids" in named or ("input_ids" in spare and len(known) == 1 and not named):
        return _tokens(table, known if specs else named, labels, preprocessing)
    if named and (not specs or named == known):
        return {name: _numbers(table, name) for name in named}, labels
    pictures = [name for name in spare if _holds_pictures(table[name].type)]
    if len(pictures) == 1:
        return decode_pictures("it", _pictures(table, pictures[0], folder), specs, preprocessing), labels
    if texts := _text_columns(table, spare, preprocessing):
        rows = list(zip(*(_column(table, name).to_pylist() for name in texts), strict=True))
        encoder = TextEncoder("it", specs, preprocessing)
        if encoder.settings.next_token:
            return encoder.running_text(["\n".join(map(" ".join, rows))])
        return encoder.samples(rows), labels
    if (not specs or len(specs) == 1) and (values := _only_input(table, spare)) is not None:
        return {specs[0].name if specs else "x": values}, labels
    raise CimcError(
        f"it has the columns {', '.join(columns[:12])}, and the model needs {', '.join(known) if specs else 'x'}",
        "name each column after its input, and the labels label",
    )


def _only_input(table: pa.Table, names: list[str]) -> np.ndarray | None:
    """The column x, or the only one of arrays, or all of them side by side where each is a number."""
    arrays = [name for name in names if name.lower() == "x" and _is_list(table[name].type)]
    arrays = arrays or [name for name in names if _is_list(table[name].type)]
    if arrays or not names:
        return _numbers(table, arrays[0]) if len(arrays) == 1 else None
    return np.stack([_numbers(table, name) for name in names], axis=1, dtype=np.float32)


def _text_columns(table: pa.Table, names: list[str], preprocessing: Preprocessing) -> list[str]:
    strings = {name.lower(): name for name in names if _holds_text(table[name].type)}
    alone = len(strings) == 1 and (preprocessing.tokenizer or len(names) == 1)
    chosen = next((usual for usual in TEXT_COLUMNS if set(usual) <= set(strings)), strings if alone else ())
    return [strings[name] for name in chosen]


def _tokens(
    table: pa.Table, names: list[str], labels: np.ndarray | None, preprocessing: Preprocessing
) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """Sequences padded to the longest. A language model's labels become each position's next token."""
    ids, filled = _padded(table, "input_ids", 0)
    columns = {"input_ids": ids, "attention_mask": filled.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
    columns |= {name: _padded(table, name, 0)[0] for name in {*names, "attention_mask"} if name in table.column_names}
    if labels is None and preprocessing.tokenizer and preprocessing.tokenizer.next_token:
        labels = np.where(columns["attention_mask"] > 0, ids, _IGNORED)
    # Hugging Face's causal models take the tokens themselves as labels, and shift them.
    if labels is not None and labels.shape == ids.shape and ((labels == ids) | (labels < 0)).all():
        labels = np.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=_IGNORED)
    elif not filled.all() and "attention_mask" not in names:
        raise CimcError(
            "the sequences differ in length, and the model takes no attention_mask",
            "compile it with that input, or make the sequences equally long",
        )
    if len(names) == 1:  # a single input is the token numbers, whatever it is called
        return {names[0]: ids}, labels
    for name in sorted(set(names) - set(columns)):
        raise CimcError(f"it has no column {name}, which the model needs", "name each column after its input")
    return {name: columns[name] for name in names}, labels


def _labels(table: pa.Table, name: str, classes: Sequence[str]) -> np.ndarray | None:
    """Class names, in the column or in a Hugging Face ClassLabel, get the model's numbers."""
    numbers = {label.casefold(): number for number, label in enumerate(classes)}
    if _holds_text(table[name].type):
        texts, rows = np.unique(_column(table, name).to_pylist(), return_inverse=True)
        for text in texts:
            if not (text.casefold() in numbers or text.isdecimal()):
                hint = suggest(text, classes) if classes else "save class numbers, counted from 0"
                raise CimcError(f"the label {text} is neither a number nor a class of the model", hint)
        return np.array([numbers[text.casefold()] if text.casefold() in numbers else int(text) for text in texts])[rows]
    if "input_ids" in table.column_names and _is_list(table[name].type):
        return _padded(table, name, _IGNORED)[0]
    labels = _numbers(table, name)
    if labels.dtype.kind == "i" and (labels == -1).all():  # how test splits withhold theirs
        return None
    names = [label.casefold() for label in _class_names(table, name)]
    if names and set(names) <= set(numbers) and set(np.unique(labels)) <= set(range(len(names))):
        return np.array([numbers[label] for label in names])[labels]
    return labels


def _class_names(table: pa.Table, name: str) -> list[str]:
    try:
        return list(map(str, json.loads(table.schema.metadata[b"huggingface"])["info"]["features"][name]["names"]))
    except (LookupError, TypeError, ValueError):
        return []


def _pictures(table: pa.Table, name: str, folder: Path | None) -> list[Picture]:
    pictures: list[Picture] = []
    for row, cell in enumerate(_column(table, name).to_pylist()):
        content = cell["bytes"] if isinstance(cell, dict) else cell
        if content is not None:
            pictures.append(EmbeddedPicture(f"in row {row} of column {name}", content))
            continue
        file = (folder or Path()) / (cell.get("path") or "")
        if folder and not file.resolve().is_relative_to(folder.resolve()):
            raise CimcError(
                f"row {row} of column {name} names {file}, which is not in {folder}",
                "save the data set with save_to_disk, which embeds its pictures",
            )
        pictures.append(file)
    return pictures


def _numbers(table: pa.Table, name: str) -> np.ndarray:
    return _dense(_column(table, name), name)


def _dense(values: pa.Array, name: str) -> np.ndarray:
    shape = [len(values)]
    while _is_list(values.type):
        if isinstance(values, pa.FixedShapeTensorArray):
            return _dense(values.storage, name).reshape(*shape, *values.type.shape)
        values = getattr(values, "storage", values)
        lengths = pc.unique(pc.list_value_length(values)).to_pylist()
        if len(lengths) != 1 or None in lengths:
            raise CimcError(f"the arrays in column {name} differ in size", "pad or crop them to one shape")
        shape, values = [*shape, *lengths], values.flatten()
    if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type) or pa.types.is_boolean(values.type)):
        raise CimcError(f"column {name} holds {values.type} values, not numbers", "convert it, or remove it")
    if values.null_count:
        raise CimcError(f"column {name} has missing values", "fill them in, or remove those rows")
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def _padded(table: pa.Table, name: str, fill: int) -> tuple[np.ndarray, np.ndarray]:
    """Sequences as [sample, position], and which of those places they fill."""
    sequences = _column(table, name)
    if not _is_list(sequences.type):
        raise CimcError(f"column {name} holds {sequences.type} values, not sequences", "save a list in each row")
    lengths, values = pc.list_value_length(sequences).to_numpy(), _dense(sequences.flatten(), name)
    filled = np.arange(lengths.max()) < lengths[:, None]
    padded = np.full((*filled.shape, *values.shape[1:]), fill, np.result_type(values, np.int8))
    padded[filled] = values
    return padded, filled


def _column(table: pa.Table, name: str) -> pa.Array:
    values = table[name].combine_chunks()
    if values.null_count:
        row = pc.index(values.is_null(), True).as_py()
        raise CimcError(f"row {row} has no {name}", "fill it in, or remove the row")
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(getattr(kind, "storage_type", kind), pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _holds_text(kind: pa.DataType) -> bool:
    return (kind.value_type if pa.types.is_dictionary(kind) else kind) in (pa.string(), pa.large_string())


def _holds_pictures(kind: pa.DataType) -> bool:
    """Encoded files: bare, or with their paths, as Hugging Face's Image feature stores them."""
    content = kind.field("bytes").type if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0 else kind
    return content in (pa.binary(), pa.large_binary())

"""All nuclei of a study as one table, streamed to a Parquet file and to an AnnData file.

The HDF5 layout follows AnnData's on-disk specification. The anndata package cannot append rows.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

_BATCH_ROWS = 100_000
_CHUNK_ROWS = 2048
# Numeric columns that are annotations of a cell rather than measurements of it.
_ANNOTATION_PREFIXES = ("box_", "probability_")
_ANNOTATION_COLUMNS = ("id", "x", "y", "x_um", "y_um", "score", "dab_positive")


class CellTableWriter:
    """Appends rows to both files.

    In AnnData, `X` has the measurements, `obs` the other columns, and `obsm["spatial"]` the `position_columns`.
    """

    def __init__(
        self, parquet_writer: pq.ParquetWriter, file: h5py.File, schema: pa.Schema, position_columns: Sequence[str]
    ) -> None:
        self._parquet_writer = parquet_writer
        self._file = file
        self._schema = schema
        self._position_columns = position_columns
        self._pending_tables = [schema.empty_table()]
        self._pending_row_count = 0
        self._row_count = 0
        self._codes: dict[str, dict[str, int]] = {field.name: {} for field in schema if field.type == pa.string()}
        self._annotation_columns = [
            name
            for name in schema.names
            if name in self._codes or name in _ANNOTATION_COLUMNS or name.startswith(_ANNOTATION_PREFIXES)
        ]
        self._feature_columns = [name for name in schema.names if name not in self._annotation_columns]

    def append_rows(self, table: pa.Table, keep_mask: np.ndarray, constants: Mapping[str, str]) -> None:
        """Append the rows in `keep_mask`, with `constants` as further columns. Missing columns stay empty."""
        for start in range(0, len(table), _BATCH_ROWS):
            batch = table.slice(start, _BATCH_ROWS).filter(keep_mask[start : start + _BATCH_ROWS])
            columns = dict(zip(batch.column_names, batch.columns, strict=True))
            for field in self._schema:
                if field.name not in columns:
                    value = pa.scalar(constants.get(field.name), field.type)
                    columns[field.name] = pa.repeat(value, len(batch))
            self._pending_tables.append(pa.table(columns, self._schema))
            self._pending_row_count += len(batch)
            if self._pending_row_count >= _BATCH_ROWS:
                self._flush_rows()

    def finish_files(self) -> None:
        """Write the remaining rows, the categories and the encodings."""
        self._flush_rows()
        obs = self._file["obs"]
        for name, codes in self._codes.items():
            group = obs[_get_key(name)]
            _set_encoding(group, "categorical")
            group.attrs["ordered"] = False
            _append_values(group, "categories", np.array(list(codes), object))
        _append_values(self._file, "var/_index", np.array(self._feature_columns, object))
        for group, columns in ((obs, self._annotation_columns), (self._file["var"], [])):
            column_order = np.array(list(map(_get_key, columns)), h5py.string_dtype())
            _set_encoding(group, "dataframe")
            group.attrs.update({"_index": "_index", "column-order": column_order})
        _set_encoding(self._file["obsm"], "dict", "0.1.0")
        _set_encoding(self._file, "anndata", "0.1.0")

    def _flush_rows(self) -> None:
        table = pa.concat_tables(self._pending_tables).combine_chunks()
        self._parquet_writer.write_table(table)
        for key, names in (("X", self._feature_columns), ("obsm/spatial", self._position_columns)):
            matrix = np.array([table[name].to_numpy() for name in names], np.float32).reshape(len(names), len(table))
            _append_values(self._file, key, matrix.T)
        row_indices = pa.array(np.arange(len(table)) + self._row_count).cast(pa.string())
        _append_values(self._file, "obs/_index", row_indices.to_numpy(zero_copy_only=False))
        for name in self._annotation_columns:
            if name in self._codes:
                _append_values(self._file, f"obs/{_get_key(name)}/codes", self._encode_texts(name, table[name]))
            else:
                dtype = np.int64 if name == "id" else np.float32  # the others may be missing for some images
                _append_values(self._file, f"obs/{_get_key(name)}", table[name].to_numpy().astype(dtype))
        self._row_count += len(table)
        self._pending_tables = [self._schema.empty_table()]
        self._pending_row_count = 0

    def _encode_texts(self, name: str, column: pa.ChunkedArray) -> np.ndarray:
        """Return each row's category index, or -1 for an empty cell."""
        codes = self._codes[name]
        encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
        lookup = [codes.setdefault(text, len(codes)) if text else -1 for text in encoded.dictionary.to_pylist()]
        return np.asarray(np.array(lookup, np.int32)[encoded.indices.to_numpy()])


@contextmanager
def open_cell_tables(
    parquet_path: Path, anndata_path: Path, schema: pa.Schema, position_columns: Sequence[str]
) -> Iterator[CellTableWriter]:
    """Create both files, which are complete when the block has succeeded."""
    text_columns = [field.name for field in schema if field.type == pa.string()]
    with (
        pq.ParquetWriter(parquet_path, schema, use_dictionary=text_columns) as parquet_writer,
        h5py.File(anndata_path, "w") as file,
    ):
        writer = CellTableWriter(parquet_writer, file, schema, position_columns)
        yield writer
        writer.finish_files()


def _get_key(column_name: str) -> str:
    return column_name.replace("/", "_")  # HDF5's path separator


def _append_values(group: h5py.Group, key: str, values: np.ndarray) -> None:
    if key not in group:
        is_text = values.dtype == object
        row_shape = values.shape[1:]
        dtype = h5py.string_dtype() if is_text else values.dtype
        chunk_shape = (_CHUNK_ROWS, *np.maximum(row_shape, 1).astype(int))
        group.create_dataset(key, (0, *row_shape), dtype, maxshape=(None,) * values.ndim, chunks=chunk_shape)
        _set_encoding(group[key], "string-array" if is_text else "array")
    dataset = group[key]
    start = len(dataset)
    dataset.resize(start + len(values), axis=0)
    dataset[start:] = values


def _set_encoding(node: h5py.HLObject, encoding_type: str, version: str = "0.2.0") -> None:
    node.attrs.update({"encoding-type": encoding_type, "encoding-version": version})

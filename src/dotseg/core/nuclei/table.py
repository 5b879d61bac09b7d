"""A columnar table of per-nucleus measurements."""

from collections.abc import Sequence

import numpy as np

Table = dict[str, np.ndarray]  # by column name, one value per nucleus


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Concatenate the rows of one or more tables with the same columns."""
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def select_rows(table: Table, keep_mask: np.ndarray) -> Table:
    """Return the rows where the (N,) `keep_mask` is true."""
    return {name: values[keep_mask] for name, values in table.items()}

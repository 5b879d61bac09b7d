"""A disk buffer of one image's nuclei, so that those of a whole slide are never all in memory."""

import pickle
from collections.abc import Iterator
from typing import IO

from dotseg.core.nuclei.instances import Instance
from dotseg.core.nuclei.table import Table


class BandStore:
    """Nuclei and their tables, pickled in horizontal bands. Iterating yields the nuclei in the order of appending."""

    def __init__(self, temporary_file: IO[bytes]) -> None:
        """Use `temporary_file`, which must be empty and writable by no other process, since it is unpickled."""
        self.temporary_file = temporary_file
        self.top_rows: list[int] = []  # non-decreasing; no nucleus of a band starts above its top row
        self.table_offsets = [0]
        self.nuclei_offsets: list[int] = []  # a band's nuclei follow its table
        self.nucleus_count = 0

    def append_band(self, top: int, nuclei: list[Instance], table: Table) -> None:
        """Store a band whose first pixel row is `top`."""
        self.temporary_file.seek(self.table_offsets[-1])
        pickle.dump(table, self.temporary_file)
        self.nuclei_offsets.append(self.temporary_file.tell())
        pickle.dump(nuclei, self.temporary_file)
        self.table_offsets.append(self.temporary_file.tell())
        self.top_rows.append(top)
        self.nucleus_count += len(nuclei)

    def load_nuclei(self, index: int) -> list[Instance]:
        """Load the nuclei of the band `index`."""
        self.temporary_file.seek(self.nuclei_offsets[index])
        return list(pickle.load(self.temporary_file))

    def iterate_tables(self) -> Iterator[Table]:
        """Yield the table of each band."""
        for offset in self.table_offsets[:-1]:
            self.temporary_file.seek(offset)
            yield pickle.load(self.temporary_file)

    def __len__(self) -> int:
        return self.nucleus_count

    def __iter__(self) -> Iterator[Instance]:
        for index in range(len(self.top_rows)):
            yield from self.load_nuclei(index)

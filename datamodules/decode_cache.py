"""An on-disk cache of decoded inputs, which later stages, other ranks and other runs memory-map."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dotseg.core.files import write_atomically
from dotseg.core.fingerprints import compute_fingerprint


@dataclass(frozen=True)
class DecodeCache:
    """Decoded arrays as `.npy` files in `directory`. With None, nothing is cached."""

    directory: Path | None = None

    def get_or_decode(
        self, files: Iterable[Path], decode_parameters: object, decode: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """Return the result of `decode`, from the cache if none of `files` has changed.

        Args:
            decode_parameters: Everything else that the result depends on. Its `repr` is part of the cache key.
        """
        if self.directory is None:
            return decode()
        file_states = [(ascii(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        cache_path = self.directory / f"{compute_fingerprint(file_states, repr(decode_parameters))}.npy"
        with suppress(FileNotFoundError):
            return np.asarray(np.load(cache_path, mmap_mode="c"))
        array = decode()
        with suppress(OSError), write_atomically(cache_path) as temporary_path:  # a full disk only costs time here
            np.save(temporary_path, array)
        return array


@contextmanager
def open_decode_cache(output_directory: Path) -> Iterator[DecodeCache]:
    """Yield a cache in a hidden subdirectory, and delete it on exit.

    `output_directory` is removed too if it is new and still empty, as after a command that rejected its input.
    """
    cache_directory = output_directory.absolute() / ".decoded"
    output_existed = output_directory.exists()
    try:
        yield DecodeCache(cache_directory)
    finally:
        shutil.rmtree(cache_directory, ignore_errors=True)
        if not output_existed:
            with suppress(OSError):
                output_directory.rmdir()

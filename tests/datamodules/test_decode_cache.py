import numpy as np
import pytest

from dotseg.datamodules.decode_cache import open_decode_cache


def test_decode_cache_reuses_until_file_changes_and_cleans_up(tmp_path):
    path, calls = tmp_path / "a.txt", []

    def read_values(channel):
        return cache.get_or_decode([path], channel, lambda: calls.append(channel) or np.loadtxt(path)).tolist()

    with pytest.raises(KeyboardInterrupt), open_decode_cache(tmp_path / "out") as cache:  # noqa: PT012
        path.write_text("1 2")
        assert read_values("red") == read_values("red") == read_values("blue") == [1, 2]
        path.write_text("1 2 3")
        assert read_values("red") == [1, 2, 3]
        raise KeyboardInterrupt
    assert calls == ["red", "blue", "red"]
    assert not (tmp_path / "out").exists()

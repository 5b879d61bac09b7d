import pytest

from dotseg.core.files import set_aside_file, write_atomically, write_csv, write_text, write_with_backup


@pytest.mark.parametrize("write_file", [write_atomically, write_with_backup])
def test_failed_write_keeps_the_old_file_and_no_temporary_file(tmp_path, write_file):
    path = tmp_path / "result.txt"
    path.write_text("old")

    def write_and_fail():
        with write_file(path) as temporary_path:
            temporary_path.write_text("half")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write_and_fail()
    assert {child.name: child.read_text() for child in tmp_path.iterdir()} == {"result.txt": "old"}


def test_write_with_backup_keeps_each_differing_version(tmp_path):
    for text in ("first", "second", "second", "third"):
        with write_with_backup(tmp_path / "a.csv") as temporary_path:
            temporary_path.write_text(text)
    contents = {path.relative_to(tmp_path).as_posix(): path.read_text() for path in tmp_path.rglob("a.csv")}
    assert contents == {"replaced/1/a.csv": "first", "replaced/2/a.csv": "second", "a.csv": "third"}


def test_set_aside_file_skips_the_users_directory_of_the_same_name(tmp_path):
    write_text(tmp_path / "replaced/1/image.png", "an input")
    write_text(tmp_path / "day2/a.csv", "mine")
    set_aside_file(tmp_path, "day2/a.csv")
    assert (tmp_path / "replaced/2/day2/a.csv").read_text() == "mine"
    assert [path.name for path in (tmp_path / "replaced/1").iterdir()] == ["image.png"]


def test_write_csv_escapes_formulas_but_not_negative_numbers(tmp_path):
    write_csv(tmp_path / "table.csv", ["name", "value", "text"], [["=1+1", -2, "-2.5"]])
    assert (tmp_path / "table.csv").read_text().splitlines()[1] == "'=1+1,-2,-2.5"

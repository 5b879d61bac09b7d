import pytest

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.sample_sheet import SampleRow, read_sample_sheet

CLEAN = "image,patient,group,Age\na,Müller,treated,61\nbatch/b,Müller,treated,61\nc,007,control,\n"


@pytest.fixture
def read_sheet(tmp_path):
    def write_and_read(content, key_columns=()):
        path = tmp_path / "samples.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_sample_sheet(path, ["a", "batch/b", "c"], key_columns, {"score"})

    return write_and_read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "\ufeffOur study,,,\n,,,\n" + CLEAN.replace("\nc", "\n,,,\n\nc") + ",,,\n",
        CLEAN.replace("image,patient,group", " Slide_ID , Case ID , GROUP "),
        CLEAN.replace("\na,", "\nA.svs,").replace(
            "batch/b,Müller,treated", "D:\\batch\\b.ome.tif,MU\u0308LLER,Treated "
        ),
        CLEAN + CLEAN,
        "".join(f"{index or ''},{line}\n" for index, line in enumerate(CLEAN.splitlines())),
    ],
)
def test_variants_read_like_the_clean_sheet(read_sheet, content):
    treated = {"patient": "Müller", "group": "treated", "Age": "61"}
    expected_rows = [
        SampleRow("a", True, "", treated),
        SampleRow("batch/b", True, "", treated),
        SampleRow("c", True, "", {"patient": "007", "group": "control", "Age": ""}),
    ]
    assert read_sheet(content) == (expected_rows, ["patient", "group"])


def test_optional_columns(read_sheet):
    rows, key_titles = read_sheet("image,core,Time_point,Score\nother/b,A-1,pre,7\n", ["time point"])
    assert rows == [
        SampleRow("other/b", False, "A-1", {"patient": "other/b", "Time_point": "pre", "sample_Score": "7"})
    ]
    assert key_titles == ["patient", "Time_point"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "A.tif,P2,treated,61\n", "line 5: lists A.tif again"),
        (CLEAN + "d,,treated,61\n", "line 5: has no patient"),
        (CLEAN + ",P2,treated,61\n", "line 5: has no image"),
        ("patient,group\nP1,a\n", "no header with the columns image"),
        (b"PK\x03\x04", "save the sheet as CSV"),
        ("", "no header"),
    ],
)
def test_invalid_sheet_is_refused(read_sheet, content, message):
    with pytest.raises(DotsegError, match=message):
        read_sheet(content)

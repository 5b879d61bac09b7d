import unicodedata

import pytest

from dotseg.core.errors import DotsegError
from dotseg.datamodules.nuclei.clicks.files import read_annotations
from dotseg.datamodules.nuclei.clicks.table import write_clicks


def read_clicks(path, shape):
    return read_annotations(path)[""].to_clicks(shape)


def parse_points(tmp_path, content):
    path = tmp_path / "slide.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_clicks(path, (50, 2000)).points_xy.tolist()


@pytest.mark.parametrize(
    "content",
    [
        "x,y\n3,4\n1200,49\n",
        "\ufeffX;Y\r\n3,0;4,2\r\n;\r\n1200;49\r\n",
        "y\tx\tclass\n4\t3\ttumour\n\n49\t1200\tstroma",
        "Clicks of Müller, day 1\n\n x , y \n 3 , 4 \n1200.0,49.9\n".encode("cp1252"),
        '"id","x (px)","y (px)"\r"1","2.6","4.4"\r"2","1.2e3","49"\r',
        "# x, y\nx y\n3  4\n# second\nx y\n1200 49\n",
        "# x,y\n3.000e+00,4.000e+00\n1.2e+03,4.9e+01\n",
        "x;y\n3.125;4.2\n1200;49\n",
        "sep=;\n;x;y;\n0;3;4;\n1;1200;49;\n",
    ],
)
def test_table_dialects_give_same_clicks(tmp_path, content):
    assert parse_points(tmp_path, content) == [[3, 4], [1200, 49]]


def test_class_names_are_normalised_and_round_trip(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,Class\n1,1, T  cell \n2,2,\n3,3\n4,4,2.0\n5,5,=1+1\n")
    clicks = read_clicks(tmp_path / "a.csv", (9, 9))
    assert clicks.classes == ["T cell", "nucleus", "nucleus", "2", "=1+1"]
    write_clicks(tmp_path / "b.csv", clicks)
    assert ",'=1+1" in (tmp_path / "b.csv").read_text()
    assert read_clicks(tmp_path / "b.csv", (9, 9)).classes == clicks.classes


def test_class_names_in_different_unicode_forms_are_one_class(tmp_path):
    spellings = [unicodedata.normalize("NFC", "épithélial"), unicodedata.normalize("NFD", "épithélial\u200b")]
    (tmp_path / "a.csv").write_text(f"x,y,class\n1,1,{spellings[0]}\n2,2,{spellings[1]}\n", encoding="utf-8")
    assert read_clicks(tmp_path / "a.csv", (9, 9)).classes == [spellings[0]] * 2


def test_header_only_table_has_no_clicks(tmp_path):
    assert parse_points(tmp_path, "x,y\n") == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("x,y\n3,4\n7,50\n", "line 3: the click x=7, y=50 is outside its 2000x50 image"),
        ("x,y\n-1,4\n", "outside"),
        ("x,y\nnan,4\n", "outside"),
        ("x,y\n3,\n", "line 2: y is ''"),
        ("x,y\n#N/A,4\n", "line 2: x is '#N/A'"),
        ("x,y\n3,four\n", "not a number"),
        ("x,y\n3,5,4,5\n", "4 values under 2 columns"),
        ('x,y\n"1,200",4\n', "decimals or thousands"),
        ("x;y\n1.200;4\n", "decimals or thousands"),
        ("x,y,X\n1,2,3\n", "more than one x"),
        ("3,4\n", "no header"),
        ("", "no header"),
        ("x,y\n4,1200\n", "are x and y swapped"),
        ("x (µm),y (µm)\n4,12\n", "in µm; save them in pixels"),
        ("x (mm),y (mm)\n4,12\n", "save them in pixels"),
        ("centroid-0,centroid-1,centroid-2\n1,2,3\n", "3-D centroids"),
        ("Object type,Centroid X px,Centroid Y px,Num points\nAnnotation,4,5,20\n", "centroid of 20 points"),
        ("index,axis-0,axis-1,axis-2\n0,1,4,5\n1,2,4,5\n", "2 planes"),
        ("index,shape-type,vertex-index,axis-0,axis-1\n0,line,0,4,5\n", "napari shapes"),
        ("x,y,class\n3,4,épithélial".encode("cp1252"), "not UTF-8"),
        ("x,y\n3,4\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_table_error_names_file_and_cause(tmp_path, content, cause):
    with pytest.raises(DotsegError, match=f"slide.csv.*{cause}"):
        parse_points(tmp_path, content)

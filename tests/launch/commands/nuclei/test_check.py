import numpy as np
import pytest
from PIL import ExifTags, Image

from dotseg.datamodules.nuclei.synthetic import write_tissue


@pytest.fixture
def data(tmp_path):
    write_tissue(tmp_path, 2, (256, 256), seed=0)
    return tmp_path


def transform_clicks(path, transform):
    points_xy = np.loadtxt(path, delimiter=",", skiprows=1)
    np.savetxt(path, transform(points_xy), delimiter=",", header="x,y")


def test_valid_clicks_are_saved_as_plain_tables(cli, data):
    expected_table = (data / "clicks/tissue_0_0.csv").read_bytes()
    transform_clicks(data / "clicks/tissue_0_0.csv", lambda xy: xy + 0.2)
    for _ in range(2):
        printed = cli("nuclei", "check", data / "images", data / "clicks", "--out", data / "out")
    assert "clicks in 2 images" in printed.out
    assert "tissue_0" not in printed.err
    assert (data / "out/tissue_0_0.csv").read_bytes() == expected_table
    assert (
        "among the click files"
        in cli("nuclei", "check", data / "images", data / "clicks", "--out", data / "clicks", status=1).err
    )


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda xy: xy[:, ::-1], "swapped"),
        (lambda xy: xy * (1, -1) + (0, 255), "counted from the bottom"),
        (lambda xy: xy[:, ::-1] * (-1, 1) + (255, 0), "turned to the right"),
        (lambda xy: xy * 0.25, "microns"),
        (lambda xy: xy * 0.65, "microns"),
        (lambda xy: xy * 0.9, "microns"),
    ],
)
def test_check_and_train_refuse_misaligned_clicks(cli, data, transform, cause):
    transform_clicks(data / "clicks/tissue_0_0.csv", transform)
    for command in ("check", "train"):
        error = cli("nuclei", command, data / "images", data / "clicks", "--out", data / command, status=1).err
        assert any("tissue_0_0.csv" in line and cause in line for line in error.splitlines())
    assert len(list(data.glob("check/overlays/*.jpg"))) == 2
    assert not (data / "train").exists()


def test_unclicked_tissue_is_named_and_dimmed(cli, data):
    (data / "clicks/tissue_0_1.csv").write_text("x,y\n")
    printed = cli("nuclei", "check", data / "images", data / "clicks", "--out", data / "out")
    assert "far from any click" in printed.err
    overlays = [np.asarray(Image.open(data / f"out/overlays/tissue_0_{index}.jpg")) for index in range(2)]
    assert overlays[1].mean() < 0.7 * overlays[0].mean()


def test_clicks_on_an_exif_rotated_view_name_the_tag(cli, data):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    Image.open(data / "images/tissue_0_0.png").save(data / "images/tissue_0_0.jpg", exif=exif)
    (data / "images/tissue_0_0.png").unlink()
    transform_clicks(data / "clicks/tissue_0_0.csv", lambda xy: 255 - xy)
    error = cli("nuclei", "train", data / "images", data / "clicks", "--out", data / "run", status=1).err
    assert "upside down. Viewers turn this image by its EXIF tag" in error


def test_edited_table_is_kept_or_set_aside(cli, data):
    command = ("nuclei", "check", data / "images", data / "clicks", "--out", data / "out")
    cli(*command)
    (data / "out/tissue_0_0.csv").write_text("mine")
    assert "may hold your corrections" in cli(*command).err
    assert (data / "out/tissue_0_0.csv").read_text() == "mine"
    cli(*command, "--overwrite")
    assert (data / "out/tissue_0_0.csv").read_text().startswith("x,y")
    assert (data / "out/replaced/1/tissue_0_0.csv").read_text() == "mine"


def test_images_without_clicks_are_skipped_unless_a_file_is_misnamed(cli, data):
    command = ("nuclei", "check", data / "images", data / "clicks", "--out", data / "out")
    misnamed = (data / "clicks/tissue_0_1.csv").rename(data / "clicks/tisue_0_1.csv")
    assert "tisue_0_1.csv fits no input" in cli(*command, status=1).err
    misnamed.unlink()
    printed = cli(*command)
    assert "clicks in 1 images" in printed.out
    assert "tissue_0_1.png" in printed.err

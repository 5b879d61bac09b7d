import pytest

from dotseg.launch.config.base import RunConfig, TrackingSettings
from dotseg.launch.experiments.tables import format_mean_and_sd, publish_tables
from dotseg.launch.report.page import ResultTable


@pytest.mark.parametrize(
    ("values", "expected"), [([0.5], "0.500"), ([0.5, 0.6, 0.7], "0.600 ± 0.100"), ([0.5, None], "")]
)
def test_format_mean_and_sd_uses_the_sample_sd(values, expected):
    assert format_mean_and_sd(values) == expected


def test_publish_tables_archives_only_edited_files(tmp_path):
    def publish():
        table = ResultTable("table1", "Table 1", ["dice"], [["0.500"]])
        config = RunConfig(tracking=TrackingSettings(mode="disabled"))
        publish_tables(tmp_path / "tables.md", "Title", "Preface", [table], config)

    publish()
    publish()
    paths = sorted(tmp_path.iterdir())
    assert [path.name for path in paths] == ["table1.csv", "tables.html", "tables.md"]
    for path in paths:
        path.write_bytes(path.read_bytes().replace(b"0.500", b"edited"))
    publish()
    for path in paths:
        assert b"0.500" in path.read_bytes()
        assert b"edited" in (tmp_path / "replaced" / f"{path.stem}-1{path.suffix}").read_bytes()

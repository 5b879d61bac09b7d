"""A study in a browser: from slides through predict and audit to a table by patient, with a restart in the middle."""

import threading
from contextlib import contextmanager
from pathlib import Path
from queue import Queue

import pytest

from dotseg.core.files import write_csv
from dotseg.launch.annotate import audit_service
from dotseg.launch.annotate.audit_command import audit_results
from dotseg.launch.annotate.server import AnnotationServer
from dotseg.launch.annotate.units import InvalidEditError
from dotseg.launch.commands.nuclei.audit.drawing import AuditOptions, open_sample, read_auditable_results

from ..commands import stubs
from ..commands.audit_inputs import PREDICT, count_classes, write_slide
from .conftest import TIMEOUT_S

CLASS_KEYS = {"tumour": "1", "stroma": "2"}


@pytest.fixture
def slides(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classes = {f"{name}.tif": write_slide(name, seed) for seed, name in enumerate("abc")}
    with stubs.use_stub_models():
        cli(*PREDICT)
        yield classes


@pytest.fixture
def run_audit(monkeypatch):
    """A context in which the command runs. It yields the server, and ends the command as Ctrl-C does."""
    servers = Queue()
    serve_forever = AnnotationServer.serve_forever
    monkeypatch.setattr(AnnotationServer, "serve_forever", lambda new: servers.put(new) or serve_forever(new, 0.01))

    @contextmanager
    def run(port=0, **options):
        command = threading.Thread(target=audit_results, args=[Path("out"), AuditOptions(**options), None, port, print])
        command.start()
        server = servers.get(timeout=TIMEOUT_S)
        try:
            yield server
        finally:
            server.shutdown()
            command.join()

    return run


def correct_tile(tab, slides):
    """Click each nucleus of the open tile that is missing or has the wrong class."""
    (left, top, right, bottom), shown = tab.evaluate("[editor.tile.box, editor.nuclei]")
    classes = slides[tab.page.inner_text("#name")]
    expected = {f"{x},{y}": name for (x, y), name in classes.items() if left <= x < right and top <= y < bottom}
    for class_name, class_key in CLASS_KEYS.items():
        tab.page.keyboard.press(class_key)
        for key, name in expected.items():
            if name == class_name != shown.get(key):
                tab.click_point(key, wait=False)
    tab.wait_until_idle()


def finish_tiles(tab, slides, tile_count):
    for _ in range(tile_count):
        correct_tile(tab, slides)
        tab.press_keys("Enter")


def test_study_goes_from_slides_to_a_table_by_patient(cli, slides, run_audit, open_tab, wait_until):
    with run_audit(tile_count=7) as server:
        tab = open_tab(server.url)
        assert tab.evaluate("Object.values(editor.tile.outlines)[0].length") == 5  # a square of the label image
        first_unit = tab.evaluate("editor.tile.unit")
        tab.press_keys("s", "n", "ArrowRight")
        assert tab.evaluate("editor.tile.unit") == first_unit
        finish_tiles(tab, slides, 3)
        tab.press_keys("z")  # reopens the third tile, so the fourth must still come next
        tab.expect_text("progress", "2 of 7 tiles")
        finish_tiles(tab, slides, 2)
        tab.expect_text("advice", "intervals appear after 5 tiles")
        correct_tile(tab, slides)
        half_done = tab.evaluate("[editor.tile.unit, editor.nuclei, editor.shell.store.progress.estimates]")
    assert stubs.read_column(Path("out/audit.csv"), "tiles")[0] == "4"

    with run_audit(server.server_port):
        with tab.page.expect_navigation():
            tab.poll_server()
        tab.wait_until_idle()
        assert tab.evaluate("[editor.tile.unit, editor.nuclei, editor.shell.store.progress.estimates]") == half_done
        finish_tiles(tab, slides, 3)
        tab.expect_text("instruction", "planned tiles are finished")
        wait_until(lambda: stubs.read_column(Path("out/audit.csv"), "tiles")[0] == "7")
        total = stubs.read_rows(Path("out/audit.csv"))[2]
        assert int(total["count_low"]) <= count_classes(*slides.values())["all"] <= int(total["count_high"])
        tab.expect_text("totals", f"{total['count_low']}\N{EN DASH}{total['count_high']}")
        tab.page.select_option("#precision", "5")
        tab.expect_text("totals", "≈")
        tab.page.click("#extend")
        tab.wait_until_idle()
        assert tab.evaluate("editor.summaries.map(({done}) => done)") == [True] * 7 + [False]

    write_csv(Path("samples.csv"), ("image", "patient"), [("a", "P1"), ("b", "P1"), ("c", "P2")])
    cli("nuclei", "summarize", "out", "--samples", "samples.csv")
    rows = {(row["patient"], row["class"]): row for row in stubs.read_rows(Path("out/study/patients.csv"))}
    for patient, names in {"P1": ["a.tif", "b.tif"], "P2": ["c.tif"]}.items():
        expected = count_classes(*map(slides.get, names))["stroma"]
        row = rows[patient, "stroma"]
        assert int(row["count"]) == 0 < float(row["audited_count_low"]) <= expected <= float(row["audited_count_high"])


def test_service_rejects_a_tile_out_of_turn_and_a_click_outside_it(slides):
    sample = open_sample(read_auditable_results(Path("out")), AuditOptions(), is_simulated=False)
    service = audit_service.AuditService(None, sample)
    first, second, _ = service.get_progress(None)["tiles"]
    _, top, right, _ = first["box"]
    for unit, items, message in (
        (second["unit"], {"done": True}, "random order"),
        (first["unit"], {f"{right},{top}": "tumour"}, "outside its tile"),
        (first["unit"], {f"{right - 1},{top}": "(no class)", "done": True}, "not one of the classes"),
    ):
        with pytest.raises(InvalidEditError, match=message):
            service.write_items({unit: items})
    assert not any(image.answers for image in sample.images)

"""Generated labelling projects, a stub model, and a browser tab with a clock that the test controls."""

import shutil
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from skimage.draw import disk
from skimage.measure import label

from dotseg.core.nuclei.instances import DEFAULT_CLASS, Instance
from dotseg.core.volumes.grid import generate_grid
from dotseg.datamodules.nuclei.directory import match_images_with_clicks
from dotseg.datamodules.nuclei.images.files import find_images, open_image_reader
from dotseg.datamodules.volumes.cases import find_cases_with_grids
from dotseg.datamodules.volumes.grid_file import read_grid, serialise_grid
from dotseg.datamodules.volumes.nifti import write_nifti
from dotseg.datamodules.volumes.scans import open_scan
from dotseg.launch.annotate import tile_images
from dotseg.launch.annotate.grid_service import GridAnnotationService
from dotseg.launch.annotate.project import ProjectStore
from dotseg.launch.annotate.routes import create_grid_router, create_tile_router
from dotseg.launch.annotate.server import AnnotationServer
from dotseg.launch.annotate.tile_service import TileAnnotationService
from dotseg.launch.annotate.training import BackgroundTrainer, TrainingJob
from dotseg.launch.config.nuclei import NucleiConfig

TIMEOUT_S = 60


@pytest.fixture(scope="session")
def wait_until():
    def wait(condition):
        deadline = time.monotonic() + 2 * TIMEOUT_S
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return wait


class Project:
    """Opens and serves a project as the commands do, without the background thread."""

    server = None
    port = 0

    def serve(self, **options):
        """Start the server, or restart it on the same port, and return its address."""
        self.stop_server()
        self.service = self.open_service(**options)
        self.server = AnnotationServer(self.create_router(self.service), self.service.project, self.port)
        self.port = self.server.server_port
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()
        return self.server.url

    def stop_server(self):
        if self.server:
            self.server.shutdown()
            self.server.server_close()
            self.server = None


class StubModel:
    """Detects every dark blob as a nucleus of its first class."""

    min_score = 0.5
    estimates_scale = True
    detector = None

    def __init__(self):
        self.classes = [DEFAULT_CLASS]

    def open_image(self, path, channel):
        return open_image_reader(path, channel)

    def detect_candidates(self, pixels, zoom):
        labels = label(pixels[..., 0] < 100)
        masks = [labels == index for index in range(1, labels.max() + 1)]
        return [Instance.from_mask(mask, score=0.9, category=self.classes[0]) for mask in masks]

    def trace_polygons_xy(self, image, scale, clicks_xy, other_clicks_xy):
        return clicks_xy[:, None] + np.array([[-6, -6], [6, -6], [6, 6], [-6, 6]])


class NucleiProject(Project):
    """Images a to d, each with two tiles of 256 px that hold four nuclei each. Image b is for validation."""

    create_router = staticmethod(create_tile_router)

    def __init__(self, directory):
        self.directory = directory
        self.images = directory / "images"
        self.clicks = directory / "clicks"
        self.images.mkdir()
        self.clicks.mkdir()
        self.model = StubModel()
        for name in "abcd":
            self.add_image(name)

    def add_image(self, name):
        pixels = np.full((256, 512, 3), (225, 170, 205), np.uint8)
        for x in range(64, 512, 128):
            for y in (64, 192):
                pixels[disk((y, x), 9)] = 70, 40, 130
        Image.fromarray(pixels).save(self.images / f"{name}.png")

    def open_service(self, classes=(), priority_tiles=(), job_type=TrainingJob):
        job = job_type(self.images, self.clicks, self.directory / "run", None, NucleiConfig(), self.directory)
        paths = find_images([self.images])
        return TileAnnotationService(ProjectStore(self.clicks), paths, BackgroundTrainer(job), classes, priority_tiles)

    def get_unit(self, service, name, column=0):
        key = next(key for key, image_name in service.describe_inputs()["images"].items() if image_name == name)
        return service.find_unit_at(key, 0.25 + column / 2, 0.5)

    def read_clicks(self):
        """Return what training reads, as {image name: {"x,y": class}}."""
        if not list(self.clicks.glob("*.geojson")):
            return {}
        clicks_by_image = {}
        for annotated_image in match_images_with_clicks(self.images, self.clicks):
            clicks = annotated_image.annotations.to_clicks((256, 512))
            points = zip(clicks.points_xy.tolist(), clicks.classes, strict=True)
            clicks_by_image[annotated_image.name] = {f"{x},{y}": name for (x, y), name in points}
        return clicks_by_image


@pytest.fixture
def nuclei(tmp_path, monkeypatch):
    project = NucleiProject(tmp_path)
    monkeypatch.setattr(tile_images, "load_nuclei_model", lambda *_: project.model)
    monkeypatch.setattr(tile_images, "load_starter_tracer", lambda *_: project.model)
    monkeypatch.setattr(tile_images, "estimate_scale", lambda *_: 1.0)
    yield project
    project.stop_server()


class GridProject(Project):
    """CT scans a to c in RAS order, each with a blank grid of 6 sections. Scan b is for validation."""

    create_router = staticmethod(create_grid_router)

    def __init__(self, directory):
        self.directory = directory
        self.scans = directory / "scans"
        self.grids = directory / "grids"
        self.grids.mkdir()
        for name in "abc":
            self.add_scan(name)

    def add_scan(self, name):
        voxels = np.full((36, 36, 12), -1000, np.int16)
        voxels[6:30, 6:30] = np.random.default_rng(0).integers(-100, 200, (24, 24, 12))
        write_nifti(self.scans / f"{name}.nii", voxels, np.diag([4.0, 4.0, 5.0, 1.0]))
        geometry = open_scan(self.scans / f"{name}.nii").geometry
        self.write_grid(generate_grid(geometry, 2, (6, 6), 2, np.random.default_rng(0)), name)

    def write_grid(self, grid, name="a"):
        (self.grids / f"{name}.grid.json").write_text(serialise_grid(grid))

    def read_grid(self, name="a"):
        return read_grid(self.grids / f"{name}.grid.json")

    def read_hits(self, section_index=0, name="a"):
        return np.flatnonzero(self.read_grid(name).sections[section_index].values > 0).tolist()

    def list_finished_sections(self, name="a"):
        return [index for index, section in enumerate(self.read_grid(name).sections) if section.values.min() >= 0]

    def open_service(self, has_model=False):
        service = GridAnnotationService(ProjectStore(self.grids), find_cases_with_grids(self.scans, self.grids))
        if has_model:
            self.suggestions = service.enable_suggestions(self.directory / "model", self.directory)
        return service


@pytest.fixture
def grids(tmp_path):
    project = GridProject(tmp_path)
    yield project
    project.stop_server()


class Tab:
    """A browser tab. Its clock stands still between actions, so that two actions are quick only if a test says so."""

    def __init__(self, context, clock, url):
        self.clock = clock
        self.page = context.new_page()
        self.errors = []
        self.requested_urls = []
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("request", lambda request: self.requested_urls.append(request.url))
        self.page.goto(url)
        self.wait_until_idle()

    def advance_clock(self):
        self.clock.time_s += 1
        self.page.clock.set_fixed_time(self.clock.time_s)

    def wait_until_idle(self):
        self.page.wait_for_function(
            "() => window.editor && !editor.shell.isLoading && !editor.shell.store.outbox.length"
        )

    def expect_text(self, element_id, text):
        expect(self.page.locator(f"#{element_id}")).to_contain_text(text)

    def evaluate(self, expression):
        return self.page.evaluate(expression)

    def press_keys(self, *keys):
        for key in keys:
            self.advance_clock()
            self.page.keyboard.press(key)
            self.wait_until_idle()

    def poll_server(self):
        self.evaluate("onfocus()")

    def pause_polling(self):
        """Have the tab miss other tabs' edits, as over a slow link."""
        self.page.evaluate("() => { editor.shell.store.fetchState = async () => {}; }")

    def locate_point(self, point):
        """Return the screen position of a pixel "x,y" of a nuclei image, or of a grid point by index."""
        script = """(point) => {
            const pixel = editor.tile ? point.split(",").map(Number) : editor.section.points[point];
            const [x, y] = (editor.toScreen ?? editor.shell.viewer.toScreen)([pixel[0] + 0.5, pixel[1] + 0.5]);
            const box = document.getElementById("overlay").getBoundingClientRect();
            return [box.x + x, box.y + y];
        }"""
        return self.page.evaluate(script, point)

    def click_point(self, point, wait=True, **options):
        self.advance_clock()
        self.page.mouse.click(*self.locate_point(point), **options)
        if wait:
            self.wait_until_idle()

    def drag_between(self, start, end, button="left"):
        """Drag between two screen positions."""
        self.page.mouse.move(*start)
        self.page.mouse.down(button=button)
        self.page.mouse.move(*end, steps=2)
        self.page.mouse.up(button=button)
        self.wait_until_idle()

    def answer_question(self, answer):
        self.page.get_by_role("button", name=answer).click()
        self.wait_until_idle()


@pytest.fixture(scope="session")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=1000 * TIMEOUT_S)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_tab(browser):
    """Opens tabs of one browser window, at the size that a 1366x768 screen leaves."""
    context = browser.new_context(viewport={"width": 1366, "height": 650})
    context.set_default_timeout(1000 * TIMEOUT_S)
    clock = SimpleNamespace(time_s=1_800_000_000)
    context.clock.set_fixed_time(clock.time_s)
    tabs = []

    def open_url(url):
        tabs.append(Tab(context, clock, url))
        return tabs[-1]

    yield open_url
    context.close()
    assert not [error for tab in tabs for error in tab.errors]

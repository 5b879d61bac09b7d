"""The latency of the labelling page in Chromium, while a model trains beside it.

python -m benchmarks.page nuclei IMAGES
python -m benchmarks.page volume SCANS GRIDS [--from MODEL]    # it labels those grids, so give it a copy
"""

import re
import shutil
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

import numpy as np
from playwright.sync_api import Page, sync_playwright

from benchmarks.measure import DOTSEG

UNIT_COUNT = 10
CLICKS_PER_UNIT = 4
PAUSE_MS = 1000
CLICK_AREA_XY = ((730, 200), (930, 400))

# Records the time from each input event to the first frame that shows its result.
INSTRUMENTATION_SCRIPT = """() => {
    window.latencies = {click: [], outline: [], next: []};
    const measureUntil = (name, start, isShown) => {
        const check = () => isShown() ? latencies[name].push(performance.now() - start) : requestAnimationFrame(check);
        requestAnimationFrame(check);
    };
    const isOutlined = () => editor.tile
        ? Object.keys(editor.nuclei).every((key) => editor.tile.outlines[key])
        : !editor.shell.store.outbox.length && editor.outline.isCurrent;
    addEventListener("pointerup", ({timeStamp}) => {
        measureUntil("click", timeStamp, () => true);
        measureUntil("outline", timeStamp, isOutlined);
    });
    addEventListener("keydown", ({key, timeStamp}) => {
        if (key === "Enter") measureUntil("next", timeStamp, () => !editor.shell.isLoading);
    });
}"""


def label_units(page: Page) -> None:
    """Click at random positions and finish each unit, at a person's pace."""
    rng = np.random.default_rng(0)
    page.keyboard.down("Shift")  # so that every click adds a nucleus, or a correction
    for _ in range(UNIT_COUNT):
        page.wait_for_function("() => !editor.shell.isLoading")
        for _ in range(CLICKS_PER_UNIT):
            page.wait_for_timeout(PAUSE_MS)
            page.mouse.click(*rng.uniform(*CLICK_AREA_XY))
        page.wait_for_timeout(PAUSE_MS)
        page.keyboard.press("Enter")
    page.wait_for_timeout(PAUSE_MS)


def main(kind: str, *args: str) -> None:
    """Start `dotseg KIND annotate ARGS`, label some units, and print the start-up time and the latencies."""
    with TemporaryDirectory() as temporary_directory, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1366, "height": 650})
        command = [*DOTSEG, kind, "annotate", *args]
        if kind == "nuclei":
            command.append(f"{temporary_directory}/clicks")
        start_time = time.monotonic()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                url = re.findall(r"http://\S+", server.stdout.readline())[0]
                print(f"address printed: {time.monotonic() - start_time:.1f} s")
                page.goto(url)
                page.wait_for_function("() => window.editor && !editor.shell.isLoading", timeout=120_000)
                print(f"first unit shown: {time.monotonic() - start_time:.1f} s")
                page.evaluate(INSTRUMENTATION_SCRIPT)
                label_units(page)
                for name, latencies_ms in page.evaluate("latencies").items():
                    if latencies_ms:
                        print(f"{name}: median {np.median(latencies_ms):.0f} ms, longest {max(latencies_ms):.0f} ms")
            finally:
                server.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])

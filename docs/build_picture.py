"""Takes the README's picture of a report: `python docs/build_picture.py oodscope-demo/report.html`."""

import io
import shutil
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

WIDTH = 1000

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": WIDTH, "height": 1200})
    page.goto(Path(sys.argv[1]).resolve().as_uri())
    page.get_by_text("Verdicts per class").click()  # folds it away
    bottom = page.get_by_role("heading", name="Most novel inputs").bounding_box()["y"] - 20
    shot = page.screenshot(clip={"x": 0, "y": 0, "width": WIDTH, "height": bottom})
picture = Image.open(io.BytesIO(shot)).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE)
picture.save(Path(__file__).with_name("report.png"), optimize=True)

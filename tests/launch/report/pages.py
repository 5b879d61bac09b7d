"""Reading a report's text and images."""

import base64
import io
import re
from html.parser import HTMLParser

import numpy as np
from PIL import Image


class ParsedPage(HTMLParser):
    """`text` has the visible text with single spaces, and `images` the (H, W, 3) pixels by caption."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.images = {}
        self.parts = []
        self.feed(re.sub(r"<style>.*</style>", "", path.read_text("utf-8"), flags=re.DOTALL))
        self.text = " ".join(" ".join(self.parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img" and (encoded := re.fullmatch(r"data:image/\w+;base64,(.*)", dict(attributes)["src"])[1]):
            image = Image.open(io.BytesIO(base64.b64decode(encoded)))
            self.images[dict(attributes)["alt"]] = np.array(image.convert("RGB"), int)

    def handle_data(self, data):
        self.parts.append(data)

    @property
    def verdict(self):
        """The text above the next steps."""
        return self.text.partition("What to do next")[0]

    @property
    def methods(self):
        """The text of the last section."""
        return self.text.split(" Methods ")[1]

    def has_in_order(self, *texts):
        offsets = [self.text.index(text) for text in texts]
        return offsets == sorted(offsets)


def count_pixels(image, colour):
    """Count the pixels near `colour`, allowing for JPEG compression and anti-aliasing."""
    return int((np.abs(image - np.array(colour)).max(2) < 60).sum())

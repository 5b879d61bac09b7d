"""Tile boxes in image pixels, and the ids that are made of them."""

Box = tuple[int, int, int, int]  # left, top, right, bottom; right and bottom are exclusive


def format_tile_id(box: Box) -> str:
    """Return a tile's id within its image, as stored in files."""
    return "_".join(map(str, box))


def parse_tile_id(tile_id: str) -> Box:
    """Invert `format_tile_id`."""
    left, top, right, bottom = map(int, tile_id.split("_"))
    return left, top, right, bottom


def format_point_key(x: float, y: float) -> str:
    """Return the item key of the pixel that contains a point, where pixel i spans i to i + 1."""
    return f"{int(x // 1)},{int(y // 1)}"


def parse_point_key(key: str) -> tuple[int, int]:
    """Return the x and y pixel indices in an item key."""
    x, y = map(int, key.split(","))
    return x, y


def is_inside_box(box: Box, x: float, y: float) -> bool:
    """Return whether a point lies in `box`."""
    left, top, right, bottom = box
    return left <= x < right and top <= y < bottom


def has_overlap(first: Box, second: Box) -> bool:
    """Return whether two boxes have a pixel in common."""
    return first[0] < second[2] and second[0] < first[2] and first[1] < second[3] and second[1] < first[3]

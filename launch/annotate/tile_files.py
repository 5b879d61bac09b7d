"""Storage of one image's tiles: finished ones in its GeoJSON file, and unfinished ones in a hidden draft file.

A tile's items are the class of each nucleus by "x,y", DONE, SUGGESTED, and SUGGESTIONS.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from dotseg.core.colours import Colour
from dotseg.core.errors import DotsegError, wrap_read_errors
from dotseg.core.files import set_aside_file, write_atomically, write_json, write_with_backup
from dotseg.core.fingerprints import compute_file_digest
from dotseg.datamodules.nuclei.clicks.geojson import read_features
from dotseg.launch.annotate import tile_features
from dotseg.launch.annotate.boxes import parse_point_key
from dotseg.launch.annotate.file_cache import FileCache
from dotseg.launch.annotate.project import STATE_VERSION
from dotseg.launch.annotate.tile_features import Feature, SavedAnnotations
from dotseg.launch.annotate.units import DONE, SUGGESTED, InvalidEditError, UnitItems

SUGGESTIONS = "offered"  # the item that holds the model's original suggestions, as JSON


def get_nuclei(items: UnitItems) -> dict[str, str]:
    """Return the class of each nucleus among a tile's items, by point key."""
    return {key: str(name) for key, name in items.items() if key not in (DONE, SUGGESTED, SUGGESTIONS)}


def count_corrections(items: UnitItems) -> int:
    """Count the nuclei that the user added, removed or reclassified."""
    suggestions = json.loads(str(items.get(SUGGESTIONS, "{}")))
    nuclei = get_nuclei(items)
    return sum(suggestions.get(key) != nuclei.get(key) for key in suggestions.keys() | nuclei.keys())


class _Draft(BaseModel):
    format: int = STATE_VERSION
    tiles: dict[str, UnitItems] = {}  # a finished tile keeps only SUGGESTIONS
    geojson_digest: str | None = None  # as the page last wrote it; version 1 lacks it


@dataclass(frozen=True)
class ImageTiles:
    """The content of an image's two files. `tiles` has the items of each finished or edited tile, by tile id."""

    saved: SavedAnnotations
    tiles: dict[str, UnitItems]

    def get_items(self, tile_id: str) -> UnitItems:
        """Return the items of any tile. One that was never edited may contain clicks from another program."""
        return self.tiles.get(tile_id) or dict(self.saved.select_clicks(tile_id))


class TileFiles:
    """Reads and writes the tiles of one image."""

    def __init__(self, geojson_path: Path, draft_path: Path) -> None:
        self.geojson_path = geojson_path
        self._draft_path = draft_path
        self._cache = FileCache([geojson_path, draft_path], self._read_files)

    def read_tiles(self) -> ImageTiles:
        """Return the current content of the files."""
        return self._cache.get_value()

    def write_tile(self, tile_id: str, items: UnitItems, colours: Mapping[str, Colour], is_validation: bool) -> None:
        """Replace the items of one tile.

        Replacing the GeoJSON file is the step that finishes or reopens a tile, so an interruption leaves either the
        old items or the new ones. A file that another program has changed is backed up first.

        Raises:
            InvalidEditError: If the file cannot be made to hold `items`.
        """
        old_features = self._read_features()
        new_features = self._edit_features(old_features, tile_id, items, colours, is_validation)
        draft = self._read_draft()
        suggestions = {key: value for key, value in items.items() if key == SUGGESTIONS}
        try:
            draft.tiles[tile_id] = draft.tiles.get(tile_id, {}) | suggestions if items.get(DONE) else items
            self._write_draft(draft)
            if new_features == old_features:
                return
            draft.geojson_digest = self._write_features(new_features, draft.geojson_digest)
            draft.tiles[tile_id] = suggestions if items.get(DONE) else items
            self._write_draft(draft)
        finally:
            self._cache.clear()

    def _read_files(self) -> ImageTiles:
        saved = tile_features.read_saved_annotations(self.geojson_path)
        drafts = self._read_draft().tiles
        tiles = {
            tile_id: {**saved.select_clicks(tile_id), **items}
            for tile_id, items in drafts.items()
            if items.keys() - {SUGGESTIONS}
        }
        for tile_id, is_suggested in saved.is_tile_suggested.items():
            tiles[tile_id] = {**saved.select_clicks(tile_id), DONE: True}
            if is_suggested:
                tiles[tile_id][SUGGESTED] = True
            if SUGGESTIONS in drafts.get(tile_id, {}):
                tiles[tile_id][SUGGESTIONS] = drafts[tile_id][SUGGESTIONS]
        return ImageTiles(saved, tiles)

    def _edit_features(
        self,
        features: list[Feature],
        tile_id: str,
        items: UnitItems,
        colours: Mapping[str, Colour],
        is_validation: bool,
    ) -> list[Feature]:
        saved = self.read_tiles().saved
        was_done = tile_id in saved.is_tile_suggested
        old_clicks = saved.select_clicks(tile_id)
        nuclei = get_nuclei(items)
        unchanged = {key for key, name in old_clicks.items() if nuclei.get(key, "").casefold() == name.casefold()}
        if was_done and not items.get(DONE):
            unchanged = set()  # all of its clicks move to the draft
            features = tile_features.remove_region(features, tile_id)
        features = tile_features.remove_points(features, old_clicks.keys() - unchanged)
        if items.get(DONE):
            metadata = tile_features.build_tile_metadata(tile_id, bool(items.get(SUGGESTED)), is_validation)
            if not was_done:
                features = tile_features.add_region(features, metadata)
            for class_name, colour in colours.items():
                pixels_xy = sorted(
                    parse_point_key(key) for key in nuclei.keys() - unchanged if nuclei[key] == class_name
                )
                if points_xy := [[x + 0.5, y + 0.5] for x, y in pixels_xy]:
                    features = tile_features.add_points(features, points_xy, class_name, colour, metadata)
        expected_keys = set(nuclei) if items.get(DONE) else unchanged
        self._check_clicks(features, tile_id, {key: nuclei[key] for key in expected_keys})
        return features

    def _check_clicks(self, features: list[Feature], tile_id: str, expected: dict[str, str]) -> None:
        """Check that training would read `expected`. The page edits points, but outlines count as clicks too."""
        try:
            actual = tile_features.parse_features(self.geojson_path, features).select_clicks(tile_id)
        except DotsegError as error:
            raise InvalidEditError(str(error)) from None
        if _fold_class_names(actual) != _fold_class_names(expected):
            raise InvalidEditError(
                f"{self.geojson_path}: has nuclei in this tile that another program outlined; change them there"
            )

    def _read_features(self) -> list[Feature]:
        return read_features(self.geojson_path) if self.geojson_path.exists() else []

    def _write_features(self, features: list[Feature], previous_digest: str | None) -> str | None:
        """Return the digest of the new file. Without features it is deleted, as an empty file means no nuclei."""
        path = self.geojson_path
        needs_backup = path.exists() and compute_file_digest(path) != previous_digest
        if features:
            write_file = write_with_backup if needs_backup else write_atomically
            with write_file(path) as temporary_path:
                temporary_path.write_text(json.dumps({"type": "FeatureCollection", "features": features}) + "\n")
            return compute_file_digest(path)
        if needs_backup:
            set_aside_file(path.parent, path.name)
        else:
            path.unlink()
        return None

    def _read_draft(self) -> _Draft:
        if not self._draft_path.exists():
            return _Draft()
        with wrap_read_errors(self._draft_path, "unfinished tiles"):
            content = json.loads(self._draft_path.read_bytes())
            if content["format"] > STATE_VERSION:
                raise DotsegError(f"{self._draft_path}: was written by a newer dotseg; upgrade to read it")
            return _Draft(**content)

    def _write_draft(self, draft: _Draft) -> None:
        tiles = {tile_id: items for tile_id, items in draft.tiles.items() if items}
        write_json(self._draft_path, _Draft(tiles=tiles, geojson_digest=draft.geojson_digest).model_dump(), indent=None)


def _fold_class_names(clicks: Mapping[str, str]) -> dict[str, str]:
    return {key: name.casefold() for key, name in clicks.items()}

// The nuclei editor: correcting a model's suggestions, tile by tile.

import { ResponseCache, getBitmap, getJson, ignoreError, postJson } from "./api.js";
import { formatCount, getElement } from "./dom.js";
import { applyChanges } from "./store.js";
import { drawTile, findNucleus, getPixelCentre, isInFrame, parsePointKey } from "./tile_overlay.js";
import { drawOverview, renderTilePanel } from "./tile_panel.js";

/** @typedef {import("./viewer.js").Point} Point */
/** @typedef {import("./viewer.js").Modifiers} Modifiers */
/** @typedef {import("./store.js").Items} Items */
/** @typedef {import("./store.js").Changes} Changes */
/**
 * A tile as `describe_unit` returns it. Boxes are left, top, right and bottom, in image pixels.
 * @typedef {object} Tile
 * @property {string} unit
 * @property {string} image
 * @property {number[]} image_size
 * @property {number[]} box
 * @property {number[]} view the box of the bitmap
 * @property {number[][][]} [rings] of the frame, where that is only a part of the box
 * @property {number[][]} [neighbours] the pixels of predicted nuclei that belong to other tiles
 * @property {boolean} is_validation
 * @property {Items} suggestions
 * @property {Record<string, number[][]>} outlines
 */

const PREFETCH_COUNT = 2;
const CACHE_CAPACITY = 20;

export class TileEditor {
  /** @type {Tile | null} */
  tile = null;
  /** @type {{changes: Changes, value: string | number | null} | null} */
  #stroke = null;
  /** @type {Promise<string | null>[]} */
  #upcomingUnits = [];
  /** @type {ImageBitmap | null} */
  #overview = null;
  #roundCount = 0;
  #isTracing = false;
  #descriptions = new ResponseCache(getJson, CACHE_CAPACITY);
  #bitmaps = new ResponseCache(getBitmap, CACHE_CAPACITY);

  /**
   * @param {import("./shell.js").Shell} shell
   * @param {{classes: import("./class_picker.js").LabelClass[], images: Record<string, string>, unclassified: string}} description
   */
  constructor(shell, { classes, images, unclassified }) {
    /** @type {import("./shell.js").Shell} */
    this.shell = shell;
    this.imageNames = images;
    this.unclassified = unclassified;
    shell.editor = this;
    shell.classPicker.setClasses(classes);
    shell.viewer.tool = this;
    shell.viewer.drawOverlay = (context) => drawTile(context, this);
    shell.addShortcuts({
      enter: () => this.finishTile(),
      s: () => shell.isLoading || this.openNextTile(),
      arrowleft: () => this.#stepTile(-1),
      arrowright: () => this.#stepTile(1),
      n: () => this.#stepImage(1),
      p: () => this.#stepImage(-1),
    });
    getElement("input").onchange = () => this.#openTileAt(getElement("input").value);
    getElement("overview").onclick = (/** @type {MouseEvent} */ { offsetX, offsetY }) => {
      const { clientWidth, clientHeight } = getElement("overview");
      if (this.tile) this.#openTileAt(this.tile.image, offsetX / clientWidth, offsetY / clientHeight);
    };
    this.openTile(() => this.selectFirstUnit());
  }

  /** The finished and half-corrected tiles. @returns {import("./tile_panel.js").TileSummary[]} */
  get summaries() {
    return this.shell.store.progress?.tiles ?? [];
  }

  /** The open tile's items. Until its first edit they are the suggestions, and nothing is stored. @returns {Items} */
  get items() {
    const stored = this.shell.store.getItems(this.tile?.unit ?? "");
    return { ...stored, ...this.#getBaseline(stored) };
  }

  /** The class of each displayed nucleus, by point key. @returns {Items} */
  get nuclei() {
    const entries = Object.entries(applyChanges(this.items, this.#stroke?.changes ?? {}));
    return Object.fromEntries(entries.filter(([key]) => key.includes(",")));
  }

  get unclassifiedKeys() {
    const { nuclei } = this;
    return Object.keys(nuclei).filter((key) => nuclei[key] === this.unclassified);
  }

  get noTileNotice() {
    return "No other tile is left. Press Ctrl-C in the terminal for the next steps";
  }

  /** Converts image to screen coordinates. @returns {(point: number[]) => Point} */
  get toScreen() {
    const { toScreen } = this.shell.viewer;
    return (point) => toScreen(this.#toBitmap(point));
  }

  /** @param {string} unit */
  openUnit(unit) {
    return this.openTile(async () => unit);
  }

  openNextTile() {
    return this.openTile(() => this.takeNextUnit());
  }

  finishTile() {
    const { shell, tile } = this;
    if (!tile || !shell.canCommit()) return;
    if (this.items.done) return void this.openNextTile();
    if (!shell.checkUnitWasSeen("tile")) return;
    /** @param {Changes} changes */
    const finish = (changes) => {
      this.#commitChanges({ ...changes, done: true });
      this.openNextTile();
    };
    const keys = this.unclassifiedKeys;
    if (keys.length) {
      const { name, value } = shell.classPicker.selected;
      shell.askQuestion(`This tile has ${formatCount(keys.length, "nucleus", "nuclei")} without a class.`, {
        [`Classify as ${name}`]: () => finish(Object.fromEntries(keys.map((key) => [key, value]))),
        "Remove from the tile": () => finish(Object.fromEntries(keys.map((key) => [key, null]))),
      });
    } else if (tile.is_validation && !Object.keys(this.nuclei).length) {
      const question = "This validation tile gets no suggestions, and you have clicked no nucleus. Is it empty?";
      shell.askQuestion(question, { "It has no nuclei": () => finish({}) });
    } else {
      finish({});
    }
  }

  /** Finishing concerns the whole frame. @param {string[]} keys */
  locateItems(keys) {
    const box = this.tile?.box ?? [];
    const points = keys.filter((key) => key.includes(",")).map(getPixelCentre);
    if (keys.includes("done")) points.push(box.slice(0, 2), box.slice(2));
    return points.map((point) => this.#toBitmap(point));
  }

  renderPanel() {
    this.#traceMissingOutlines();
    this.renderProgress();
    drawOverview(this, this.#overview);
  }

  renderProgress() {
    const { progress } = this.shell.store;
    if (progress) {
      this.shell.classPicker.setClasses(progress.classes);
      this.#refreshSuggestions(progress.training.round_count);
    }
    renderTilePanel(this);
  }

  canEdit() {
    return this.shell.canEdit();
  }

  /** @param {Point} point @param {Modifiers} modifiers */
  handleClick(point, { shiftKey, altKey }) {
    if (!this.tile) return;
    const { value } = this.shell.classPicker.selected;
    const key = shiftKey ? undefined : findNucleus(this, this.shell.viewer.toScreen(point));
    if (key) return this.#commitChanges({ [key]: altKey || this.nuclei[key] === value ? null : value });
    const x = Math.floor(point[0] + this.tile.view[0]);
    const y = Math.floor(point[1] + this.tile.view[1]);
    if (!isInFrame(this.tile, [x, y])) this.shell.showNotice("Only nuclei with their centre in the frame count");
    else if (!altKey) this.#commitChanges({ [`${x},${y}`]: value });
  }

  /** Shift-drag classifies nuclei, and Alt-drag removes them. @param {Point} point @param {Modifiers} modifiers */
  beginStroke(point, { shiftKey, altKey }) {
    if (!shiftKey && !altKey) return false;
    this.#stroke = { changes: {}, value: altKey ? null : this.shell.classPicker.selected.value };
    this.extendStroke(point);
    return true;
  }

  /** @param {Point} point */
  extendStroke(point) {
    const { viewer } = this.shell;
    const key = viewer.isVisible(point) && findNucleus(this, viewer.toScreen(point));
    if (!this.#stroke || !key) return;
    this.#stroke.changes[key] = this.#stroke.value;
    viewer.draw();
  }

  /** @param {boolean} shouldSave */
  endStroke(shouldSave) {
    const changes = this.#stroke?.changes ?? {};
    this.#stroke = null;
    this.#commitChanges(shouldSave ? changes : {});
  }

  /** @param {number[]} point in the image */
  #toBitmap([x, y]) {
    const [left, top] = this.tile?.view ?? [0, 0];
    return [x - left, y - top];
  }

  /** Returns what the first edit of a tile stores besides itself. @param {Items} stored @returns {Items} */
  #getBaseline(stored) {
    if (!this.tile || this.tile.is_validation || Object.keys(stored).length) return {};
    return { ...this.tile.suggestions, suggested: true, offered: JSON.stringify(this.tile.suggestions) };
  }

  /** @param {Changes} changes */
  #commitChanges(changes) {
    if (!this.tile) return;
    const { unit } = this.tile;
    this.shell.commitChanges({ [unit]: changes }, this.#getBaseline(this.shell.store.getItems(unit)));
  }

  /** Resumes at the last position, unless its image is gone or unreadable. */
  async selectFirstUnit() {
    const { unit } = this.shell.position;
    const canResume = unit && (await this.loadTile(unit).catch(ignoreError));
    if (!canResume) return this.#requestUnit(true, null);
    this.#upcomingUnits.push(this.#requestUnit(true, unit).catch(ignoreError));
    return unit;
  }

  /** @param {() => Promise<string | null>} selectUnit */
  openTile(selectUnit) {
    const { shell } = this;
    const load = async () => {
      const unit = await selectUnit();
      return unit ? this.loadTile(unit) : null;
    };
    return shell.loadAndShow(load, (loaded) => {
      if (!loaded) return shell.showNotice(this.noTileNotice);
      const { tile, bitmap } = loaded;
      if (tile.image !== this.tile?.image) this.#loadOverview(tile.image);
      this.tile = tile;
      shell.store.visibleUnit = tile.unit;
      shell.viewer.bitmap = bitmap;
      shell.viewer.fitBitmap();
      shell.savePosition({ unit: tile.unit });
      this.prefetchUnits(tile.unit);
    });
  }

  /** @param {string} currentUnit */
  prefetchUnits(currentUnit) {
    while (this.#upcomingUnits.length < PREFETCH_COUNT) {
      const previous = this.#upcomingUnits.at(-1) ?? Promise.resolve();
      this.#upcomingUnits.push(previous.then(() => this.#requestUnit(false, currentUnit)).catch(ignoreError));
    }
  }

  /** A prefetched tile displays without waiting for its labels to be fetched again. @param {string} unit */
  async loadTile(unit) {
    const { store } = this.shell;
    const wasFetched = store.hasUnit(unit);
    const labels = store.fetchState(unit);
    labels.catch(ignoreError);
    const [tile, bitmap] = await Promise.all([
      this.#descriptions.get(`unit/${unit}`),
      this.#bitmaps.get(`image/${unit}`),
      wasFetched || labels,
    ]);
    return { tile, bitmap };
  }

  /**
   * Asks the server for another tile, and prefetches it.
   * @param {boolean} restart whether skipped tiles may be offered again
   * @param {string | null} currentUnit
   * @returns {Promise<string | null>}
   */
  async #requestUnit(restart, currentUnit) {
    const unit = await postJson("next", { restart, current_unit: currentUnit });
    if (unit) await this.loadTile(unit);
    return unit;
  }

  /** When the new tiles run out, the skipped and half-corrected ones are offered again. */
  async takeNextUnit() {
    const currentUnit = this.tile?.unit ?? null;
    while (this.#upcomingUnits.length) {
      const unit = await this.#upcomingUnits.shift();
      if (unit && unit !== currentUnit && !this.shell.store.getItems(unit).done) return unit;
    }
    return (await this.#requestUnit(false, currentUnit)) ?? this.#requestUnit(true, currentUnit);
  }

  /** The position is in fractions of the image's size. @param {string} image */
  #openTileAt(image, xFraction = 0.5, yFraction = 0.5) {
    return this.openTile(() => getJson(`unit-at/${image}?x=${xFraction}&y=${yFraction}`));
  }

  /** Passes over unreadable images. @param {1 | -1} direction */
  #stepImage(direction) {
    const keys = Object.keys(this.imageNames);
    const index = keys.indexOf(this.tile?.image ?? "");
    const candidates = direction > 0 ? keys.slice(index + 1) : keys.slice(0, Math.max(index, 0)).reverse();
    if (!candidates.length) return;
    this.openTile(async () => {
      for (const image of candidates.slice(0, -1)) {
        const unit = await getJson(`unit-at/${image}?x=0.5&y=0.5`).catch(ignoreError);
        if (unit) return unit;
      }
      return getJson(`unit-at/${candidates.at(-1)}?x=0.5&y=0.5`);
    });
  }

  /** Moves among the tiles that have labels. @param {1 | -1} direction */
  #stepTile(direction) {
    const index = this.summaries.findIndex(({ unit }) => unit === this.tile?.unit);
    const target = this.summaries[(index < 0 ? this.summaries.length : index) + direction];
    if (target) this.openUnit(target.unit);
  }

  /** Has a new model suggest the upcoming tiles. The open one stays as it is. @param {number} roundCount */
  async #refreshSuggestions(roundCount) {
    if (roundCount === this.#roundCount) return;
    this.#roundCount = roundCount;
    this.#descriptions.clear();
    for (const unit of await Promise.all(this.#upcomingUnits)) {
      if (unit) this.#descriptions.get(`unit/${unit}`);
    }
  }

  /** @param {string} image */
  async #loadOverview(image) {
    this.#overview = null;
    const overview = await this.#bitmaps.get(`overview/${image}`).catch(ignoreError);
    if (image !== this.tile?.image) return;
    this.#overview = overview;
    drawOverview(this, overview);
  }

  async #traceMissingOutlines() {
    const { tile } = this;
    if (!tile || this.#isTracing) return;
    const keys = Object.keys(this.nuclei);
    const missingKeys = keys.filter((key) => !tile.outlines[key]);
    if (!missingKeys.length) return;
    this.#isTracing = true;
    const clicks = missingKeys.map(parsePointKey);
    const otherClicks = keys.filter((key) => tile.outlines[key]).map(parsePointKey);
    const outlines = await postJson(`outlines/${tile.unit}`, { clicks, other_clicks: otherClicks }).catch(() => []);
    missingKeys.forEach((key, index) => (tile.outlines[key] = outlines[index] ?? []));
    this.#isTracing = false;
    this.shell.render();
  }
}

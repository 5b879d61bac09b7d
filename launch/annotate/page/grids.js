// The grid editor: labelling the points on a scan's sections, and correcting the filled outline on any slice.

import { RequestError, ResponseCache, getBitmap, getJson, ignoreError } from "./api.js";
import { clamp, formatCount, getElement } from "./dom.js";
import { createCorrectionChanges, isCorrectionKey, locateCorrection } from "./grid_corrections.js";
import { SliceOutline } from "./grid_outline.js";
import { MISS, drawSlice, findPointsAlong, getPointCentres } from "./grid_overlay.js";
import { formatDirection, renderGridPanel } from "./grid_panel.js";
import { applyChanges } from "./store.js";

/** @typedef {import("./viewer.js").Point} Point */
/** @typedef {import("./viewer.js").Modifiers} Modifiers */
/** @typedef {import("./store.js").Items} Items */
/** @typedef {import("./store.js").Changes} Changes */
/** @typedef {{name: string, sequence: number, low: number, high: number, is_ct: boolean}} IntensityWindow */
/** @typedef {{key: string, name: string, error: string, done_count: number, section_count: number}} ScanSummary */
/** @typedef {{unit: string, points: number[][], suggestions: Items | null}} Section */
/**
 * A scan as `describe_scan` returns it.
 * @typedef {object} Scan
 * @property {string} key
 * @property {string} name
 * @property {import("./class_picker.js").LabelClass[]} classes
 * @property {IntensityWindow[]} windows
 * @property {Point} pixel_mm
 * @property {string[] | null} sides
 * @property {string[] | null} directions
 * @property {number[] | null} image_numbers
 * @property {number} slice_count
 * @property {number[]} sections the slice index of each
 * @property {any} initialProgress added by the page when it opens the scan
 */

const CACHE_CAPACITY = 60;
const SLICE_UNIT_PREFIX = "slice";

export class GridEditor {
  /** @type {Scan | null} */
  scan = null;
  slice = 0;
  /** @type {Section | null} */
  section = null; // null between sections
  /** @type {IntensityWindow} */
  window = { name: "", sequence: 0, low: 0, high: 1, is_ct: false };
  /** @type {any} */
  progress = null; // of the open scan
  outline = new SliceOutline();
  /** @type {{lastPoint: Point, isErasing?: boolean, changes: Changes} | null} */
  #stroke = null;
  #target = { key: "", slice: 0 }; // while loading, it is ahead of what is displayed
  /** @type {{zoom: number, centre: Point} | null} */
  #viewBeforeReview = null;
  #suggestionsRefetchedFor = "";
  #descriptions = new ResponseCache(getJson, CACHE_CAPACITY);
  #bitmaps = new ResponseCache(getBitmap, CACHE_CAPACITY);

  /** @param {import("./shell.js").Shell} shell @param {{scans: ScanSummary[]}} description */
  constructor(shell, { scans }) {
    /** @type {import("./shell.js").Shell} */
    this.shell = shell;
    this.scans = scans;
    const { viewer, position } = shell;
    this.outline.isEnabled = !position.isOutlineHidden;
    shell.editor = this;
    shell.onViewReset = () => this.#selectWindow(this.window.name);
    viewer.tool = this;
    viewer.drawOverlay = (context) => drawSlice(context, this);
    this.outline.onChange = () => shell.render();
    viewer.onScroll = (steps) => this.#stepSlice(steps);
    viewer.onDisplayRangeChange = () => this.#adoptDisplayRange();
    shell.addShortcuts({
      enter: () => this.finishSection(),
      arrowup: () => this.#stepSlice(-1),
      arrowdown: () => this.#stepSlice(1),
      arrowleft: () => this.#stepSection(-1),
      arrowright: () => this.#stepSection(1),
      "[": () => this.finishEmptySections(-1),
      "]": () => this.finishEmptySections(1),
      o: () => this.#toggleOutline(),
      w: () => this.#selectNextWindow(),
      n: () => this.#stepScan(1),
      p: () => this.#stepScan(-1),
    });
    getElement("input").onchange = () => this.#openScan([getElement("input").value]);
    getElement("window").onchange = () => this.#selectWindow(getElement("window").value);

    const resumed = scans.filter(({ key }) => key === position.scan);
    const unfinished = scans.filter((scan) => scan.done_count < scan.section_count);
    const keys = [...new Set([...resumed, ...unfinished, ...scans])].map(({ key }) => key);
    this.#openScan(keys, (scan) => (scan.key === position.scan ? position.slice : undefined));
  }

  /** The open slice's items, and the suggested hits that await confirmation. */
  get labels() {
    const { store } = this.shell;
    const items = applyChanges(store.getItems(store.visibleUnit ?? ""), this.#stroke?.changes ?? {});
    return { items, suggestions: items.done ? {} : (this.section?.suggestions ?? {}) };
  }

  get sectionStates() {
    return this.scan ? this.#getSectionStates(this.scan) : [];
  }

  /** The preset that the window was derived from. */
  get presetWindow() {
    return this.scan?.windows.find(({ name }) => name === this.window.name) ?? this.window;
  }

  get isWindowCustom() {
    return this.window.low !== this.presetWindow.low || this.window.high !== this.presetWindow.high;
  }

  /** Whether the model's suggestions for the open section are still to come. */
  get isAwaitingSuggestions() {
    return !this.section?.suggestions && ["pending", "ready"].includes(this.progress?.suggestions.state);
  }

  /** @param {string} unit */
  openUnit(unit) {
    const [key, index] = unit.split("-");
    if (index.startsWith(SLICE_UNIT_PREFIX)) {
      return this.#openScan([key], () => Number(index.slice(SLICE_UNIT_PREFIX.length)));
    }
    return this.#openScan([key], (scan) => scan.sections[Number(index)]);
  }

  finishSection() {
    const { shell, section } = this;
    if (!shell.canCommit()) return;
    if (!section) return this.#explainMissingPoints();
    const { items, suggestions } = this.labels;
    if (items.done) return this.#openUnfinishedSection();
    const view = { zoom: shell.viewer.zoom, centre: shell.viewer.centre };
    if (!shell.checkUnitWasSeen("section")) {
      if (shell.viewer.zoom !== view.zoom) this.#viewBeforeReview = view;
      return;
    }
    const finish = () => {
      const confirmed = Object.entries(suggestions).filter(([point]) => !(point in items));
      this.#commitChanges({ ...Object.fromEntries(confirmed), ...createFinishChanges(items) });
      this.#openUnfinishedSection();
    };
    if (this.isAwaitingSuggestions && !hasHits(items)) {
      const question =
        "The model's suggestions have not arrived yet, and you have marked no hit. Is this section empty?";
      shell.askQuestion(question, { "It has no hits": finish });
    } else {
      finish();
    }
  }

  /** Finishes the sections without a hit on one side of the open slice, as empty. @param {1 | -1} direction */
  finishEmptySections(direction) {
    const { shell, scan } = this;
    if (!scan || !shell.canCommit()) return;
    const beyond = this.sectionStates.filter(({ slice }) => direction * (slice - this.slice) > 0);
    const blank = beyond.filter((state) => !state.isDone && !state.hasHits);
    if (direction < 0) blank.reverse(); // an undo opens the first, which should be the nearest
    const entries = blank.map(({ unit }) => [unit, createFinishChanges(shell.store.getItems(unit))]);
    shell.commitChanges(Object.fromEntries(entries));
    const side = formatDirection(scan, direction);
    shell.showNotice(`Marked ${formatCount(blank.length, "section")} as empty, on the side of ${side}. Z undoes it`);
  }

  /** Finishing concerns every point. @param {string[]} keys */
  locateItems(keys) {
    const centres = getPointCentres(this.section);
    if (keys.includes("done")) return centres;
    return keys.map((key) => (isCorrectionKey(key) ? locateCorrection(key) : centres[Number(key)])).filter(Boolean);
  }

  renderPanel() {
    const { progress } = this.shell.store;
    if (progress) this.scans = progress.scans;
    if (this.scan && progress?.scan === this.scan.key) this.progress = progress;
    if (this.scan) this.outline.request(this.scan.key, this.slice, this.progress.mask_version);
    renderGridPanel(this);
    this.#showArrivedSuggestions();
  }

  canEdit() {
    return this.shell.canEdit();
  }

  /** @param {Point} point @param {Modifiers} modifiers */
  handleClick(point, modifiers) {
    if (modifiers.altKey) this.#correctOutline(point, MISS);
    else if (modifiers.shiftKey) this.#correctOutline(point, Number(this.shell.classPicker.selected.value));
    else if (this.beginStroke(point, modifiers)) this.endStroke(true);
    else this.#explainMissingPoints();
  }

  /** @param {Point} point @param {Modifiers} modifiers */
  beginStroke(point, { shiftKey, altKey }) {
    if (!this.section || shiftKey || altKey) return false;
    this.#stroke = { lastPoint: point, changes: {} };
    this.extendStroke(point);
    return true;
  }

  /** The first grid point that a stroke meets decides whether it paints or erases. @param {Point} point */
  extendStroke(point) {
    const stroke = this.#stroke;
    if (!stroke) return;
    const { items, suggestions } = this.labels;
    const { value } = this.shell.classPicker.selected;
    for (const index of findPointsAlong(this, stroke.lastPoint, point)) {
      const isHit = (items[index] ?? suggestions[index]) === value;
      stroke.isErasing ??= isHit;
      if (!stroke.isErasing) stroke.changes[index] = value;
      else if (isHit) stroke.changes[index] = index in suggestions ? MISS : null;
    }
    stroke.lastPoint = point;
    this.shell.viewer.draw();
  }

  /** @param {boolean} shouldSave */
  endStroke(shouldSave) {
    const changes = this.#stroke?.changes ?? {};
    this.#stroke = null;
    this.#commitChanges(shouldSave ? changes : {});
  }

  /** @param {Changes} changes */
  #commitChanges(changes) {
    if (!this.section) return;
    const { wasShown } = this.outline;
    /** @type {Changes} */
    const aids = wasShown ? { outline_shown: true } : {};
    if (this.section.suggestions && (wasShown || !this.labels.items.done)) aids.suggested = true;
    this.shell.commitChanges({ [this.section.unit]: changes }, aids);
  }

  /** @param {Point} point @param {number} label */
  #correctOutline(point, label) {
    const { shell } = this;
    if (!this.outline.isEnabled) return shell.showNotice("Press O to show the outline, and then correct it");
    const changes = createCorrectionChanges(shell.viewer, this.labels.items, point, label);
    shell.commitChanges({ [String(shell.store.visibleUnit)]: changes });
  }

  #toggleOutline() {
    this.outline.isEnabled = !this.outline.isEnabled;
    this.shell.savePosition({ isOutlineHidden: !this.outline.isEnabled });
    this.shell.showNotice(this.outline.isEnabled ? "The outline is shown" : "The outline is hidden");
    this.shell.render();
  }

  #explainMissingPoints() {
    const nextSection = this.scan?.sections.length ? ", and → opens the next section" : "";
    this.shell.showNotice(`This slice has no points. Shift-click or Alt-click corrects the outline${nextSection}`);
  }

  /** @param {Scan} scan */
  #getSectionStates({ key, sections }) {
    return sections.map((slice, index) => {
      const unit = `${key}-${index}`;
      const items = this.shell.store.getItems(unit);
      return { unit, slice, isDone: Boolean(items.done), hasHits: hasHits(items) };
    });
  }

  /** It never leaves the scan, so that Enter cannot open another patient. */
  #openUnfinishedSection() {
    if (this.#viewBeforeReview) Object.assign(this.shell.viewer, this.#viewBeforeReview);
    this.#viewBeforeReview = null;
    const unfinished = this.sectionStates.filter(({ isDone }) => !isDone);
    const next = unfinished.find(({ slice }) => slice > this.slice) ?? unfinished[0];
    if (next) return void this.openUnit(next.unit);
    const others = this.scans.filter(({ key }) => key !== this.scan?.key);
    const isAllDone = others.every((scan) => scan.done_count === scan.section_count && !scan.error);
    this.shell.showNotice(isAllDone ? "Every scan is done" : "This scan is done. N opens the next, and P the previous");
    this.shell.render();
  }

  /**
   * Opens the first scan among `keys` that can be read.
   * @param {string[]} keys
   * @param {(scan: Scan) => number | undefined} [selectSlice] the default is the first unfinished section
   */
  async #openScan(keys, selectSlice) {
    const { shell } = this;
    const load = async () => {
      const scan = await this.#loadFirstReadableScan(keys);
      const isNewScan = scan.key !== this.scan?.key;
      const firstUnfinished = this.#getSectionStates(scan).find(({ isDone }) => !isDone);
      const slice = selectSlice?.(scan) ?? firstUnfinished?.slice ?? scan.sections[0] ?? scan.slice_count >> 1;
      const window = isNewScan ? this.#selectInitialWindow(scan) : this.window;
      this.#target = { key: scan.key, slice };
      return { scan, slice, window, isNewScan, ...(await this.#loadSlice(scan, slice, window)) };
    };
    if (keys[0] !== this.scan?.key) this.#target = { key: keys[0], slice: 0 };
    await shell.loadAndShow(load, ({ scan, slice, window, isNewScan, bitmap, section }) => {
      Object.assign(this, { scan, slice, window, section });
      Object.assign(shell.viewer, { bitmap, pixelSize: scan.pixel_mm, displayRange: [0, 1] });
      shell.store.visibleUnit = section?.unit ?? `${scan.key}-${SLICE_UNIT_PREFIX}${slice}`;
      this.#viewBeforeReview = null;
      if (isNewScan) {
        this.progress = scan.initialProgress;
        shell.classPicker.setClasses(scan.classes);
        shell.viewer.fitBitmap();
      }
      this.outline.request(scan.key, slice, this.progress.mask_version);
      shell.savePosition({ scan: scan.key, slice, window });
      const nextSlice = scan.sections.find((sectionSlice) => sectionSlice > slice);
      if (nextSlice !== undefined) this.#loadSlice(scan, nextSlice, window).catch(ignoreError);
    });
    if (!shell.isLoading) this.#target = { key: this.scan?.key ?? "", slice: this.slice };
  }

  /** The server marks each scan that fails in its list of scans. @param {string[]} keys @returns {Promise<Scan>} */
  async #loadFirstReadableScan([key, ...otherKeys]) {
    if (this.scan?.key === key) return this.scan;
    try {
      const scan = await getJson(`scan/${key}`);
      return { ...scan, initialProgress: await this.shell.store.fetchState(`${key}-${SLICE_UNIT_PREFIX}0`) };
    } catch (error) {
      if (!(error instanceof RequestError) || error.isDisconnection || !otherKeys.length) throw error;
      this.shell.showNotice(`Passed over a scan that cannot be read: ${error.message}`);
      return this.#loadFirstReadableScan(otherKeys);
    }
  }

  /** @param {Scan} scan @param {number} slice @param {IntensityWindow} window */
  async #loadSlice({ key, sections }, slice, { sequence, low, high }) {
    const index = sections.indexOf(slice);
    const query = new URLSearchParams({ sequence: `${sequence}`, low: `${low}`, high: `${high}` });
    const [bitmap, section] = await Promise.all([
      this.#bitmaps.get(`image/${key}/${slice}?${query}`),
      index < 0 ? null : this.#descriptions.get(`unit/${key}-${index}`),
    ]);
    return { bitmap, section };
  }

  /** Reloads the open section, once, when its suggestions have become ready. */
  #showArrivedSuggestions() {
    const { section, shell } = this;
    const hasArrived = section && !section.suggestions && this.progress?.suggestions.state === "ready";
    if (!hasArrived || shell.isLoading || shell.viewer.gesture || this.#suggestionsRefetchedFor === section.unit)
      return;
    this.#suggestionsRefetchedFor = section.unit;
    this.#descriptions.clear();
    this.#stepSlice(0);
  }

  /** Keeps a custom window only where its values mean the same. @param {Scan} scan @returns {IntensityWindow} */
  #selectInitialWindow(scan) {
    const { position } = this.shell;
    const preset = scan.windows.find(({ name }) => name === position.window?.name);
    if (!preset) return scan.windows[0];
    return preset.is_ct || scan.key === position.scan ? position.window : preset;
  }

  /** @param {string} name of a preset */
  #selectWindow(name) {
    this.window = this.scan?.windows.find((window) => window.name === name) ?? this.window;
    this.#stepSlice(0);
  }

  /** From a custom window, it first returns to the preset. */
  #selectNextWindow() {
    const windows = this.scan?.windows ?? [];
    const index = windows.indexOf(this.presetWindow) + (this.isWindowCustom ? 0 : 1);
    if (windows.length) this.#selectWindow(windows[index % windows.length].name);
  }

  /** Has the server render the slice with the range that the viewer has been approximating. */
  #adoptDisplayRange() {
    if (!this.scan || this.shell.isLoading) return;
    const { low, high } = this.window;
    const [lowFraction, highFraction] = this.shell.viewer.displayRange;
    this.window = { ...this.window, low: low + lowFraction * (high - low), high: low + highFraction * (high - low) };
    this.#stepSlice(0);
  }

  /** @param {number} steps */
  #stepSlice(steps) {
    const { scan } = this;
    if (!scan || scan.key !== this.#target.key) return;
    const slice = clamp(this.#target.slice + steps, 0, scan.slice_count - 1);
    this.#target = { key: scan.key, slice };
    this.#openScan([scan.key], () => slice);
  }

  /** @param {1 | -1} direction */
  #stepSection(direction) {
    if (!this.scan?.sections.length) return this.#stepSlice(direction);
    const beyond = this.scan.sections.filter((slice) => direction * (slice - this.#target.slice) > 0);
    const nearest = direction > 0 ? beyond[0] : beyond.at(-1);
    if (nearest !== undefined) this.#stepSlice(nearest - this.#target.slice);
  }

  /** @param {1 | -1} direction */
  #stepScan(direction) {
    const index = this.scans.findIndex(({ key }) => key === this.scan?.key);
    const beyond = direction > 0 ? this.scans.slice(index + 1) : this.scans.slice(0, Math.max(index, 0)).reverse();
    const keys = beyond.filter(({ error }) => !error).map(({ key }) => key);
    if (keys.length) this.#openScan(keys);
  }
}

/** @param {Items} items */
const listPointKeys = (items) => Object.keys(items).filter((key) => /^\d+$/.test(key));

/** @param {Items} items */
const hasHits = (items) => listPointKeys(items).some((point) => items[point] !== MISS);

/** A finished section lists no misses. They are removed explicitly, so that an undo restores them. @param {Items} items */
function createFinishChanges(items) {
  const misses = listPointKeys(items).filter((point) => items[point] === MISS);
  return { ...Object.fromEntries(misses.map((point) => [point, null])), done: true };
}

// The gallery: one nucleus at a time in its context, and one key to give it a class.

import { getBitmap, getJson, ignoreError, postJson } from "./api.js";
import { formatCount, getElement, renderLines, renderTable } from "./dom.js";

/**
 * A nucleus as `describe_unit` returns it, in image pixels.
 * @typedef {{unit: string, name: string, pixel: number[], outline: number[][], view: number[]}} Nucleus
 */
/** @typedef {{nucleus: Nucleus, bitmap: ImageBitmap}} LoadedNucleus */
/** @typedef {{name: string, label_count: number, f1: number | null, verdict: string | null}} ClassVerdict */

const PREFETCH_COUNT = 2;
const MARKER_STROKES = Object.entries({ "#000": 4, "#ffd84d": 2 }); // visible on any stain, and no class's colour
const ADVICE =
  "F1 is cross-validated on your labels, which are harder than typical nuclei. Once it stops rising, press Ctrl-C in " +
  "the terminal for the model. Single labels cannot show that a class is fit to count; an audit can.";

export class GalleryEditor {
  /** @type {Nucleus | null} */
  nucleus = null;
  /** @type {Promise<LoadedNucleus | null>[]} */
  #upcoming = [];
  /** @type {string[]} */
  #shownUnits = [];

  /**
   * @param {import("./shell.js").Shell} shell
   * @param {{classes: import("./class_picker.js").LabelClass[]}} description
   */
  constructor(shell, { classes }) {
    this.shell = shell;
    shell.editor = this;
    shell.classPicker.setClasses(classes);
    shell.classPicker.onSelect = () => this.#labelNucleus();
    shell.viewer.drawOverlay = (context) => this.#drawMarker(context);
    shell.addShortcuts({
      s: () => shell.isLoading || this.#openNextNucleus(),
      arrowleft: () => this.#stepNucleus(-1),
      arrowright: () => this.#stepNucleus(1),
    });
    this.#openNextNucleus();
  }

  /** @param {string} unit */
  openUnit(unit) {
    return this.#showNucleus(() => this.#loadNucleus(unit));
  }

  locateItems() {
    return this.nucleus ? [this.#toBitmap(this.nucleus.pixel)] : [];
  }

  renderPanel() {
    const { nucleus, shell } = this;
    const { progress } = shell.store;
    /** @type {ClassVerdict[]} */
    const verdicts = progress?.verdicts ?? [];
    const className = nucleus && shell.store.getItems(nucleus.unit).class;
    const labelCount = verdicts.reduce((sum, row) => sum + row.label_count, 0);
    getElement("name").textContent = nucleus?.name ?? "";
    getElement("position").textContent = className ? `Labelled ${className}.` : "";
    getElement("instruction").textContent = nucleus ? "Press the key of the outlined nucleus's class." : "";
    getElement("progress").textContent = `${formatCount(labelCount, "nucleus", "nuclei")} labelled`;
    getElement("advice").textContent = ADVICE;
    renderLines("warnings", progress?.warnings ?? []);
    const rows = verdicts.map((row) => [row.name, row.label_count, row.f1?.toFixed(2) ?? "–", row.verdict ?? "–"]);
    renderTable("verdicts", ["class", "labels", "F1", "verdict"], rows);
  }

  #labelNucleus() {
    const { nucleus, shell } = this;
    if (!nucleus || !shell.canCommit() || !shell.checkUnitWasSeen("nucleus")) return;
    shell.commitChanges({ [nucleus.unit]: { class: shell.classPicker.selected.value } });
    this.#openNextNucleus();
  }

  /** Takes a prefetched nucleus. One whose prefetch failed is requested again, so that its error shows. */
  #openNextNucleus() {
    return this.#showNucleus(async () => {
      const loaded = (await this.#upcoming.shift()) ?? (await this.#requestNucleus());
      while (this.#upcoming.length < PREFETCH_COUNT) this.#upcoming.push(this.#requestNucleus().catch(ignoreError));
      return loaded;
    });
  }

  /** Moves among the nuclei that this tab has shown. @param {1 | -1} direction */
  #stepNucleus(direction) {
    const unit = this.#shownUnits[this.#shownUnits.indexOf(this.nucleus?.unit ?? "") + direction];
    if (unit) this.openUnit(unit);
  }

  async #requestNucleus() {
    const unit = await postJson("next", {});
    return unit ? this.#loadNucleus(unit) : null;
  }

  /** @param {string} unit @returns {Promise<LoadedNucleus>} */
  async #loadNucleus(unit) {
    const labels = this.shell.store.fetchState(unit);
    const [nucleus, bitmap] = await Promise.all([getJson(`unit/${unit}`), getBitmap(`image/${unit}`), labels]);
    return { nucleus, bitmap };
  }

  /** @param {() => Promise<LoadedNucleus | null>} load */
  #showNucleus(load) {
    const { shell } = this;
    return shell.loadAndShow(load, (loaded) => {
      if (!loaded) return shell.showNotice("No other nucleus is left. Press Ctrl-C in the terminal for the model");
      const { unit } = loaded.nucleus;
      if (!this.#shownUnits.includes(unit)) this.#shownUnits.push(unit);
      this.nucleus = loaded.nucleus;
      shell.store.visibleUnit = unit;
      shell.viewer.bitmap = loaded.bitmap;
      shell.viewer.fitBitmap();
    });
  }

  /** @param {number[]} point in the image */
  #toBitmap([x, y]) {
    const [left, top] = this.nucleus?.view ?? [0, 0];
    return [x - left, y - top];
  }

  /** Draws the outline, or a ring where the server no longer has it. @param {CanvasRenderingContext2D} context */
  #drawMarker(context) {
    if (!this.nucleus) return;
    const { toScreen } = this.shell.viewer;
    const { outline, pixel } = this.nucleus;
    context.beginPath();
    for (const point of outline) context.lineTo(...toScreen(this.#toBitmap(point)));
    if (!outline.length) context.arc(...toScreen(this.#toBitmap(pixel)), 40, 0, 2 * Math.PI);
    context.closePath();
    for (const [strokeStyle, lineWidth] of MARKER_STROKES) {
      Object.assign(context, { strokeStyle, lineWidth });
      context.stroke();
    }
  }
}

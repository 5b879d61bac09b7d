// The filled outline of the open slice, which the server computes from the saved points and corrections.

import { getErrorMessage, getJson } from "./api.js";

/** @typedef {{label: number, points: number[][]}} Contour */

export class SliceOutline {
  isEnabled = true;
  error = "";
  onChange = () => {};
  #requested = { path: "", version: "" };
  /** @type {{path: string, version: string, contours: Contour[]}} */
  #loaded = { path: "", version: "", contours: [] };
  #isLoading = false;
  /** @type {Set<string>} */
  #shownPaths = new Set();

  /** After an edit, the previous contours stay until the new ones arrive, but never over another slice. */
  get contours() {
    return this.isEnabled && this.#loaded.path === this.#requested.path ? this.#loaded.contours : [];
  }

  /** Whether the open slice has had an outline in this tab, even if it is hidden now. */
  get wasShown() {
    return this.#shownPaths.has(this.#requested.path);
  }

  get isCurrent() {
    return this.#loaded.path === this.#requested.path && this.#loaded.version === this.#requested.version;
  }

  /** @param {string} scanKey @param {number} slice @param {string} version changes whenever the mask may have */
  request(scanKey, slice, version) {
    this.#requested = { path: `outline/${scanKey}/${slice}`, version };
    if (this.contours.length) this.#shownPaths.add(this.#requested.path);
    if (this.isEnabled && !this.isCurrent && !this.#isLoading) this.#load();
  }

  /** One request runs at a time, so that scrolling and painting queue no work that is already out of date. */
  async #load() {
    const requested = this.#requested;
    this.#isLoading = true;
    try {
      this.#loaded = { ...requested, contours: await getJson(requested.path) };
      this.error = "";
    } catch (error) {
      this.#loaded = { ...requested, contours: [] };
      this.error = getErrorMessage(error);
    }
    this.#isLoading = false;
    this.onChange();
  }
}

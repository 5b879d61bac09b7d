// What both editors share: loading a unit, the rules for when it may be changed, undo, polling and messages.

import { RequestError, getErrorMessage, ignoreError, postJson } from "./api.js";
import { ClassPicker } from "./class_picker.js";
import { createElement, formatCount, getElement } from "./dom.js";
import { UndoHistory, createUnitStep } from "./history.js";
import { installKeyboardHandlers } from "./keyboard.js";
import { Store, applyChanges } from "./store.js";
import { Viewer } from "./viewer.js";

/** @typedef {import("./store.js").Changes} Changes */
/** @typedef {Record<string, (event?: KeyboardEvent) => unknown>} Shortcuts */
/**
 * @typedef {object} Editor
 * @property {(unit: string) => Promise<unknown>} openUnit
 * @property {(keys: string[]) => number[][]} locateItems bitmap points that must be visible for the items to change
 * @property {() => void} renderPanel
 */

const POLL_INTERVAL_MS = 1000;
const NOTICE_DURATION_MS = 3500;
const POSITION_SAVE_DELAY_MS = 300;
const MIN_DISPLAY_MS = 500; // longer than a double-click, and shorter than inspecting a unit

export class Shell {
  /** @type {Editor | null} */
  editor = null;
  /** @type {Shortcuts} */
  shortcuts = {};
  isLoading = true; // until the requested unit is on screen
  onViewReset = () => {};
  #loadCount = 0;
  #loadError = "";
  #connectionError = "";
  #stateError = "";
  /** @type {{unit: string, message: string} | null} */
  #rejection = null;
  #finishableTime = Infinity;
  #timers = { notice: 0, position: 0 };
  #positionStorageKey;

  /** @param {{project: string, session: string, kind: string, position: any}} description */
  constructor({ project, session, kind, position }) {
    document.body.className = `of-${kind}`;
    this.#positionStorageKey = `dotseg-position/${project}`;
    this.position = JSON.parse(sessionStorage.getItem(this.#positionStorageKey) ?? "null") ?? position;
    this.viewer = new Viewer(getElement("image"), getElement("overlay"));
    this.history = new UndoHistory(project);
    this.classPicker = new ClassPicker(this.position.class);
    this.classPicker.onSelect = () => this.savePosition({ class: this.classPicker.selected.value });
    this.store = new Store(project, session);
    this.store.onChange = () => this.render();
    this.store.onRemoteChange = () => this.restartDisplayTimer();
    this.store.onRejection = (units, reason) => {
      this.history.discardSteps(units);
      this.#rejection = { unit: units[0], message: `A change was not saved. ${reason}.` };
    };
    installKeyboardHandlers(this);
    for (const button of document.querySelectorAll("button[data-key]")) {
      button.addEventListener("click", () => this.shortcuts[String(button.getAttribute("data-key"))]());
    }
    getElement("dismiss").onclick = () => this.#dismissProblem();
    onbeforeunload = (event) => void (this.store.outbox.length && event.preventDefault());
    onfocus = () => this.#poll();
    this.#pollForever();
  }

  /** The error that is shown over the image. While there is one, no unit can be finished. */
  get problem() {
    const { saveError } = this.store;
    return saveError || this.#connectionError || this.#rejection?.message || this.#stateError || this.#loadError;
  }

  /** @param {Shortcuts} shortcuts by lower-case `KeyboardEvent.key` */
  addShortcuts(shortcuts) {
    Object.assign(this.shortcuts, shortcuts);
  }

  /** Stores where the user is, for a reload and for the next start. @param {object} changes */
  savePosition(changes) {
    Object.assign(this.position, changes);
    sessionStorage.setItem(this.#positionStorageKey, JSON.stringify(this.position));
    clearTimeout(this.#timers.position);
    const sendPosition = () => postJson("position", this.position).catch(ignoreError);
    this.#timers.position = setTimeout(sendPosition, POSITION_SAVE_DELAY_MS);
  }

  resetView() {
    this.viewer.displayRange = [0, 1];
    this.viewer.fitBitmap();
    this.onViewReset();
  }

  /**
   * Loads something and shows it, unless a later call has superseded this one. Meanwhile nothing can be edited.
   * @template T
   * @param {() => Promise<T>} load
   * @param {(loaded: T) => void} show must set `store.visibleUnit`
   */
  async loadAndShow(load, show) {
    this.#loadCount += 1;
    const loadNumber = this.#loadCount;
    const isCurrent = () => loadNumber === this.#loadCount;
    this.isLoading = true;
    this.render();
    try {
      const loaded = await load();
      if (!isCurrent()) return;
      show(loaded);
      this.#loadError = "";
      this.#stateError = "";
      this.viewer.draw();
      await new Promise(requestAnimationFrame);
    } catch (error) {
      if (isCurrent()) this.#loadError = `${getErrorMessage(error)}.`;
    }
    if (!isCurrent()) return;
    this.isLoading = false;
    this.restartDisplayTimer();
    this.render();
  }

  /** Requires that what is now on screen be seen before it is finished, and cancels any question about it. */
  restartDisplayTimer() {
    this.#finishableTime = Date.now() + MIN_DISPLAY_MS;
    getElement("question").close("");
  }

  /** Returns whether the visible unit may be changed now. If not, it tells the user why. */
  canEdit() {
    let reason = "";
    if (this.#connectionError) reason = "dotseg is not connected, so that was not labelled";
    else if (this.isLoading || !this.viewer.bitmap) reason = "Still loading, so that was not labelled";
    else if (this.viewer.isOverlayHidden) reason = "Release H to label";
    if (reason) this.showNotice(reason);
    return !reason;
  }

  /** Like `canEdit`, but also requires that no error is shown. */
  canCommit() {
    if (!this.canEdit()) return false;
    if (this.problem) this.showNotice("Deal with the message above first");
    return !this.problem;
  }

  /**
   * Returns whether the user has seen the whole visible unit. If part of it is off screen, it zooms out.
   * @param {string} noun for the unit
   */
  checkUnitWasSeen(noun) {
    if (Date.now() < this.#finishableTime) {
      this.showNotice(`This ${noun} has only just appeared, so it was not finished`);
      return false;
    }
    if (this.#revealItems(["done"])) {
      this.restartDisplayTimer();
      this.showNotice(`Part of this ${noun} was off screen. Check it, and press Enter again`);
      return false;
    }
    return true;
  }

  /** Zooms out if any of the items is off screen, and returns whether it did. @param {string[]} keys */
  #revealItems(keys) {
    const isHidden = !this.editor?.locateItems(keys).every(this.viewer.isVisible);
    if (isHidden) this.viewer.fitBitmap();
    return isHidden;
  }

  /**
   * Saves one user action, as one undo step.
   * @param {Record<string, Changes>} changesByUnit
   * @param {Changes} [baseline] is saved into the visible unit first, and an undo leaves it
   */
  commitChanges(changesByUnit, baseline = {}) {
    /** @type {import("./history.js").Step} */
    const step = {};
    /** @type {Record<string, Changes>} */
    const savedChanges = {};
    for (const [unit, changes] of Object.entries(changesByUnit)) {
      const unitBaseline = unit === this.store.visibleUnit ? baseline : {};
      const unitStep = createUnitStep(applyChanges(this.store.getItems(unit), unitBaseline), changes);
      if (!unitStep) continue;
      step[unit] = unitStep;
      savedChanges[unit] = { ...unitBaseline, ...unitStep.after };
    }
    if (!Object.keys(step).length) return this.render();
    if (String(this.store.visibleUnit) in step) this.#finishableTime = 0; // editing a unit shows that it was seen
    this.store.submitEdit(savedChanges);
    this.history.addStep(step);
  }

  /** Opens the unit that an undo or redo changes, and then changes it. @param {"undo" | "redo"} direction */
  async applyHistoryStep(direction) {
    const [unit] = this.history.listUnits(direction);
    if (!unit) return this.showNotice(`There is nothing to ${direction}`);
    if (!this.canEdit()) return;
    if (unit !== this.store.visibleUnit) await this.editor?.openUnit(unit);
    const isStillNext = unit === this.history.listUnits(direction)[0];
    if (this.isLoading || unit !== this.store.visibleUnit || !isStillNext) return;
    const changesByUnit = this.history.popChanges(direction, (changedUnit) => this.store.getItems(changedUnit));
    const unitCount = Object.keys(changesByUnit).length;
    if (!unitCount) return this.showNotice("Another tab has changed those labels since");
    this.#revealItems(Object.keys(changesByUnit[unit] ?? {}));
    this.store.submitEdit(changesByUnit);
    if (unitCount > 1) this.showNotice(`The ${direction} changed ${unitCount} sections, starting with this one`);
  }

  /**
   * Asks a question in a modal dialog. Enter and Escape both go back, so a repeated key cannot confirm anything.
   * @param {string} question
   * @param {Record<string, () => void>} actions by button label
   */
  askQuestion(question, actions) {
    const dialog = getElement("question");
    getElement("question-text").textContent = question;
    const buttons = ["Go back", ...Object.keys(actions)].map((label) => {
      const onclick = () => {
        dialog.close();
        if (label in actions && this.canCommit()) actions[label]();
      };
      return createElement("button", { textContent: label, onclick });
    });
    getElement("answers").replaceChildren(...buttons);
    dialog.showModal();
  }

  /** @param {string} text */
  showNotice(text) {
    getElement("notice").textContent = text;
    clearTimeout(this.#timers.notice);
    this.#timers.notice = setTimeout(() => (getElement("notice").textContent = ""), NOTICE_DURATION_MS);
  }

  render() {
    const { problem } = this;
    getElement("stage").classList.toggle("loading", this.isLoading || Boolean(this.#connectionError));
    getElement("problem").hidden = !problem;
    getElement("error").textContent = problem;
    getElement("dismiss").hidden = !problem || ![this.#rejection?.message, this.#loadError].includes(problem);
    getElement("status").textContent = this.#formatStatus();
    this.viewer.draw();
    this.editor?.renderPanel();
  }

  #formatStatus() {
    const unsavedCount = this.store.outbox.length;
    if (unsavedCount) return `${formatCount(unsavedCount, "change")} not saved yet`;
    if (this.#connectionError) return "Not connected";
    if (this.isLoading) return "Loading…";
    return this.problem ? "See the message" : "All changes saved";
  }

  /** After a rejection, it opens the unit concerned. */
  #dismissProblem() {
    const unit = this.#rejection?.unit;
    this.#rejection = null;
    this.#loadError = "";
    if (unit && unit !== this.store.visibleUnit) this.editor?.openUnit(unit);
    this.render();
  }

  async #pollForever() {
    for (;;) {
      await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
      await this.#poll();
    }
  }

  /** Picks up other tabs' edits. After a server restart it reloads, as the inputs and the model may have changed. */
  async #poll() {
    try {
      await this.store.fetchState(this.store.visibleUnit);
      this.#connectionError = "";
      this.#stateError = "";
    } catch (error) {
      if (!(error instanceof RequestError)) throw error;
      if (error.isDisconnection) {
        this.#connectionError = `${error.message}.`;
      } else {
        this.#connectionError = "";
        this.#stateError = `${error.message}.`;
        await this.store.fetchState(null).catch(ignoreError); // the unit may be gone because of a restart
      }
    }
    this.render();
    const isBusy = this.store.outbox.length || this.viewer.gesture || this.#rejection;
    if (this.store.hasServerRestarted && !isBusy) location.reload();
  }
}

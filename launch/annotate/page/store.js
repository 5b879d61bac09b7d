// The client side of the edit protocol, which units.py and session.py define.
// The displayed labels are the server's plus the edits in the outbox. The outbox is kept in localStorage until the
// server answers, so an edit outlives the tab and the server.

import { RequestError, getErrorMessage, getJson, postJson, withTimeout } from "./api.js";

/** @typedef {number | string | boolean} ItemValue */
/** @typedef {Record<string, ItemValue>} Items */
/** @typedef {Record<string, ItemValue | null>} Changes the new value of each item, where null removes it */
/** @typedef {{id: string, visible_unit: string | null, units: Record<string, {base: string, changes: Changes}>}} Edit */
/** @typedef {{items: Items, revision: string}} UnitState */
/** @typedef {{session: string, timestamp: number, units: Record<string, UnitState>, progress: any}} Snapshot */

const RETRY_INTERVAL_MS = 1000;

export class Store {
  /** @type {Edit[]} */
  outbox = [];
  /** @type {any} */
  progress = null;
  /** @type {string | null} */
  visibleUnit = null;
  saveError = ""; // why the outbox is blocked
  hasServerRestarted = false;
  onChange = () => {};
  onRemoteChange = () => {}; // the visible unit changed, and not by this tab's action
  /** @type {(units: string[], reason: string) => void} */
  onRejection = () => {};
  /** @type {Map<string, UnitState & {timestamp: number}>} */
  #saved = new Map();
  #progressTimestamp = 0;
  #isSending = false;
  #editCount = 0;
  #storagePrefix;
  #session;

  /** @param {string} projectKey @param {string} session */
  constructor(projectKey, session) {
    this.#storagePrefix = `dotseg-outbox/${projectKey}/`;
    this.#session = session;
    const storageKeys = Object.keys(localStorage).filter((key) => key.startsWith(this.#storagePrefix));
    const storedEdits = storageKeys.sort().map((key) => JSON.parse(localStorage.getItem(key) ?? "null"));
    this.outbox = storedEdits.filter(Boolean);
    this.#sendOutbox();
  }

  /** @param {string} unit */
  hasUnit(unit) {
    return this.#saved.has(unit);
  }

  /** Fetches the state of `unit` and its related units, and returns the progress. @param {string | null} unit */
  async fetchState(unit) {
    const snapshot = await getJson(unit ? `state?unit=${unit}` : "state", withTimeout());
    this.#update(() => this.#applySnapshot(snapshot));
    return snapshot.progress;
  }

  /** @param {string} unit @returns {Items} */
  getItems(unit) {
    let items = this.#saved.get(unit)?.items ?? {};
    for (const edit of this.outbox) {
      if (unit in edit.units) items = applyChanges(items, edit.units[unit].changes);
    }
    return items;
  }

  /** Queues one edit, based on what `getItems` now returns. @param {Record<string, Changes>} changesByUnit */
  submitEdit(changesByUnit) {
    this.#editCount += 1;
    const id = `${Date.now()}-${String(this.#editCount).padStart(6, "0")}-${crypto.randomUUID()}`; // sorts by age
    /** @type {Edit} */
    const edit = { id, visible_unit: this.visibleUnit, units: {} };
    for (const [unit, changes] of Object.entries(changesByUnit)) {
      const previousEdit = this.outbox.findLast((queued) => unit in queued.units);
      edit.units[unit] = { base: previousEdit?.id ?? this.#saved.get(unit)?.revision ?? "", changes };
    }
    this.outbox.push(edit);
    this.#sendOutbox();
    this.onChange();
    localStorage.setItem(this.#storagePrefix + id, JSON.stringify(edit));
  }

  /** Sends the edits in order, one at a time, and retries each until the server applies or rejects it. */
  async #sendOutbox() {
    if (this.#isSending) return;
    this.#isSending = true;
    while (this.outbox.length) {
      const edit = this.outbox[0];
      const response = await postJson("edit", edit, withTimeout()).catch((error) => error);
      if (!(response instanceof RequestError)) {
        this.#completeEdit(edit, response.error, response);
      } else if (response.status === 400) {
        this.#completeEdit(edit, response.message, null);
      } else {
        this.saveError = `Not saved yet: ${getErrorMessage(response)}. Your changes are kept in this browser.`;
        this.onChange();
        await new Promise((resolve) => setTimeout(resolve, RETRY_INTERVAL_MS));
      }
    }
    this.#isSending = false;
  }

  /** @param {Edit} edit @param {string} rejectionReason empty if it was applied @param {Snapshot | null} snapshot */
  #completeEdit(edit, rejectionReason, snapshot) {
    this.#update(() => {
      this.outbox.shift();
      localStorage.removeItem(this.#storagePrefix + edit.id);
      this.saveError = "";
      if (snapshot) this.#applySnapshot(snapshot);
      if (rejectionReason) this.onRejection(Object.keys(edit.units), rejectionReason);
    });
  }

  /** @param {Snapshot} snapshot */
  #applySnapshot({ session, timestamp, units, progress }) {
    this.hasServerRestarted ||= session !== this.#session;
    for (const [unit, state] of Object.entries(units)) {
      if (timestamp >= (this.#saved.get(unit)?.timestamp ?? 0)) this.#saved.set(unit, { ...state, timestamp });
    }
    if (timestamp >= this.#progressTimestamp) {
      this.progress = progress;
      this.#progressTimestamp = timestamp;
    }
  }

  /** Runs `changeState`, and notifies the listeners. @param {() => void} changeState */
  #update(changeState) {
    const serialiseVisibleItems = () => JSON.stringify(Object.entries(this.getItems(this.visibleUnit ?? "")).sort());
    const before = serialiseVisibleItems();
    changeState();
    if (serialiseVisibleItems() !== before) this.onRemoteChange();
    this.onChange();
  }
}

/** @param {Items} items @param {Changes} changes @returns {Items} */
export function applyChanges(items, changes) {
  const result = { ...items };
  for (const [key, value] of Object.entries(changes)) {
    if (value === null) delete result[key];
    else result[key] = value;
  }
  return result;
}

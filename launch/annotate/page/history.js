// The undo and redo stacks of one tab. They are kept in sessionStorage, so they survive a reload.

/** @typedef {import("./store.js").Changes} Changes */
/** @typedef {import("./store.js").Items} Items */
/** @typedef {Record<string, {before: Changes, after: Changes}>} Step one user action, by unit */
/** @typedef {"undo" | "redo"} Direction */

const MAX_STEPS = 300;

export class UndoHistory {
  /** @type {Record<Direction, Step[]>} */
  #stacks;
  #storageKey;

  /** @param {string} projectKey */
  constructor(projectKey) {
    this.#storageKey = `dotseg-history/${projectKey}`;
    this.#stacks = JSON.parse(sessionStorage.getItem(this.#storageKey) ?? '{"undo": [], "redo": []}');
  }

  /** @param {Step} step */
  addStep(step) {
    this.#stacks = { undo: [...this.#stacks.undo, step].slice(-MAX_STEPS), redo: [] };
    this.#save();
  }

  /** Returns the units that the next undo or redo changes. @param {Direction} direction */
  listUnits(direction) {
    return Object.keys(this.#stacks[direction].at(-1) ?? {});
  }

  /**
   * Moves a step to the other stack, and returns the changes that undo or redo it.
   * An item that another tab has changed since is left out.
   * @param {Direction} direction @param {(unit: string) => Items} getItems
   */
  popChanges(direction, getItems) {
    const step = this.#stacks[direction].pop() ?? {};
    this.#stacks[direction === "undo" ? "redo" : "undo"].push(step);
    this.#save();
    /** @type {Record<string, Changes>} */
    const changesByUnit = {};
    for (const [unit, { before, after }] of Object.entries(step)) {
      const [expected, target] = direction === "undo" ? [after, before] : [before, after];
      const items = getItems(unit);
      const changes = Object.entries(target).filter(([key]) => (items[key] ?? null) === expected[key]);
      if (changes.length) changesByUnit[unit] = Object.fromEntries(changes);
    }
    return changesByUnit;
  }

  /** Discards the steps that involve any of `units`. @param {string[]} units */
  discardSteps(units) {
    const isUnrelated = (/** @type {Step} */ step) => !units.some((unit) => unit in step);
    this.#stacks = { undo: this.#stacks.undo.filter(isUnrelated), redo: this.#stacks.redo.filter(isUnrelated) };
    this.#save();
  }

  #save() {
    sessionStorage.setItem(this.#storageKey, JSON.stringify(this.#stacks));
  }
}

/** Returns the part of a step for one unit, or null if nothing changes. @param {Items} items @param {Changes} changes */
export function createUnitStep(items, changes) {
  const keys = Object.keys(changes).filter((key) => (items[key] ?? null) !== changes[key]);
  if (!keys.length) return null;
  return {
    before: Object.fromEntries(keys.map((key) => [key, items[key] ?? null])),
    after: Object.fromEntries(keys.map((key) => [key, changes[key]])),
  };
}

// The class buttons and their keyboard shortcuts.

import { createElement, renderChildren } from "./dom.js";

/** @typedef {{value: number | string, name: string, colour: number[]}} LabelClass */

const MAX_SHORTCUT = 9;
const UNCLASSIFIED_COLOUR = "#ffd84d";

export class ClassPicker {
  /** @type {LabelClass[]} */
  classes = [];
  onSelect = () => {};
  /** @type {number | string | undefined} */
  #selectedValue;

  /** @param {number | string | undefined} initialValue */
  constructor(initialValue) {
    this.#selectedValue = initialValue;
  }

  get selected() {
    return this.classes.find(({ value }) => value === this.#selectedValue) ?? this.classes[0];
  }

  /** @param {LabelClass[]} classes */
  setClasses(classes) {
    this.classes = classes;
    this.#render();
  }

  /** Selects the class with a shortcut, and returns whether there is one. @param {string} key */
  selectByShortcut(key) {
    const match = this.classes.find((_, index) => this.#getShortcut(index) === key);
    if (match) this.#selectClass(match);
    return Boolean(match);
  }

  /** Returns a CSS colour. @param {unknown} value */
  getColour(value) {
    const match = this.classes.find((labelClass) => labelClass.value === value);
    return match ? `rgb(${match.colour.join(" ")})` : UNCLASSIFIED_COLOUR;
  }

  /** The shortcut is the class's label if all labels are single digits, or else its position. @param {number} index */
  #getShortcut(index) {
    const usesLabels = this.classes.every(({ value }) => typeof value === "number" && value <= MAX_SHORTCUT);
    const number = usesLabels ? Number(this.classes[index].value) : index + 1;
    return number <= MAX_SHORTCUT ? String(number) : null;
  }

  /** @param {LabelClass} labelClass */
  #selectClass({ value }) {
    this.#selectedValue = value;
    this.#render();
    this.onSelect();
  }

  #render() {
    const rows = this.classes.map((labelClass) => ({ labelClass, isSelected: labelClass === this.selected }));
    renderChildren("classes", rows, ({ labelClass, isSelected }, index) => {
      const button = createElement("button", {
        textContent: `${labelClass.name} `,
        ariaPressed: String(isSelected),
        onclick: () => this.#selectClass(labelClass),
      });
      const shortcut = this.#getShortcut(index);
      if (shortcut) button.append(createElement("kbd", { textContent: shortcut }));
      button.style.setProperty("--colour", this.getColour(labelClass.value));
      return button;
    });
  }
}

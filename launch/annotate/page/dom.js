// Small helpers for the DOM and for text.

/** @type {WeakMap<Element, string>} */
const renderedData = new WeakMap();

/** @param {string} id @returns {any} */
export const getElement = (id) => document.getElementById(id);

/** @param {string} tag @param {object} properties @returns {any} */
export const createElement = (tag, properties) => Object.assign(document.createElement(tag), properties);

/**
 * Rebuilds an element's children only if `items` changed, so that polling disturbs no click or open drop-down.
 * @template T @param {string} id @param {T[]} items @param {(item: T, index: number) => Node} createChild
 */
export function renderChildren(id, items, createChild) {
  const parent = getElement(id);
  const data = JSON.stringify(items);
  if (renderedData.get(parent) === data) return;
  renderedData.set(parent, data);
  parent.replaceChildren(...items.map(createChild));
}

/** @param {string} id @param {string[]} lines */
export const renderLines = (id, lines) =>
  renderChildren(id, lines, (textContent) => createElement("li", { textContent }));

/** A table without rows has no header either. @param {string} id @param {string[]} header @param {unknown[][]} rows */
export function renderTable(id, header, rows) {
  renderChildren(id, rows.length ? [header, ...rows] : [], (cells, index) => {
    const row = createElement("tr", {});
    row.append(...cells.map((textContent) => createElement(index ? "td" : "th", { textContent })));
    return row;
  });
}

/** @param {string} id @param {{label: string, value: string}[]} options @param {string} selectedValue */
export function renderSelect(id, options, selectedValue) {
  renderChildren(id, options, ({ label, value }) => new Option(label, value));
  if (getElement(id).value !== selectedValue) getElement(id).value = selectedValue;
}

/** @param {Record<string, unknown>} conditions by CSS class */
export const joinClassNames = (conditions) =>
  Object.keys(conditions)
    .filter((name) => conditions[name])
    .join(" ");

/** @param {number} count @param {string} singular @param {string} [plural] */
export const formatCount = (count, singular, plural = `${singular}s`) => `${count} ${count === 1 ? singular : plural}`;

/** @param {number} value @param {number} low @param {number} high */
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

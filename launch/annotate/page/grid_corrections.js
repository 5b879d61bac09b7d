// Corrections of the outline. Each is an item of its slice, with the key "x,y" of its pixel and a label as its value.

/** @typedef {import("./store.js").Items} Items */

export const CORRECTION_RADIUS_PX = 6;

/** @param {string} key */
export const isCorrectionKey = (key) => key.includes(",");

/** Returns the bitmap coordinates of the pixel's centre. @param {string} key */
export const locateCorrection = (key) => key.split(",").map((index) => Number(index) + 0.5);

/**
 * Returns the changes for a click: it removes the marker under it, or else adds a correction.
 * @param {import("./viewer.js").Viewer} viewer @param {Items} items @param {number[]} point @param {number} label
 * @returns {import("./store.js").Changes}
 */
export function createCorrectionChanges({ toScreen, bitmap }, items, point, label) {
  const [clickX, clickY] = toScreen(point);
  const isUnderClick = (/** @type {string} */ key) => {
    const [x, y] = toScreen(locateCorrection(key));
    return Math.hypot(x - clickX, y - clickY) < CORRECTION_RADIUS_PX;
  };
  const clickedKey = Object.keys(items).filter(isCorrectionKey).find(isUnderClick);
  if (clickedKey) return { [clickedKey]: null };
  const [x, y] = point.map(Math.floor);
  const isInBitmap = bitmap && x >= 0 && y >= 0 && x < bitmap.width && y < bitmap.height;
  return isInBitmap ? { [`${x},${y}`]: label } : {};
}

// Drawing a slice's outline, points and corrections, and hit testing.

import { clamp } from "./dom.js";
import { CORRECTION_RADIUS_PX, isCorrectionKey, locateCorrection } from "./grid_corrections.js";

/** @typedef {import("./grids.js").GridEditor} GridEditor */
/** @typedef {import("./viewer.js").Point} Point */

export const MISS = 0;
const BRUSH_RADIUS_SPACINGS = 0.4;
const MAX_MARKER_RADIUS_PX = 9;

/** Returns the points' bitmap coordinates. @param {import("./grids.js").Section | null} section */
export const getPointCentres = (section) => (section?.points ?? []).map(([x, y]) => [x + 0.5, y + 0.5]);

/** Returns the mean distance between neighbouring points, in screen pixels. @param {GridEditor} editor */
function computeSpacingPx({ section, shell }) {
  const { bitmap, scale } = shell.viewer;
  const areaPx = (bitmap?.width ?? 0) * scale[0] * (bitmap?.height ?? 0) * scale[1];
  return Math.sqrt(areaPx / (section?.points.length || 1));
}

/**
 * Returns the indices of the visible points near a segment, in the order in which it passes them.
 * A fast drag sends few events, so testing only their positions would leave holes.
 * @param {GridEditor} editor @param {Point} start @param {Point} end
 */
export function findPointsAlong(editor, start, end) {
  const { toScreen, isVisible } = editor.shell.viewer;
  const [startX, startY] = toScreen(start);
  const [endX, endY] = toScreen(end);
  const deltaX = endX - startX;
  const deltaY = endY - startY;
  const radiusPx = BRUSH_RADIUS_SPACINGS * computeSpacingPx(editor);
  const matches = getPointCentres(editor.section).flatMap((centre, index) => {
    const [x, y] = toScreen(centre);
    const projection = ((x - startX) * deltaX + (y - startY) * deltaY) / (deltaX ** 2 + deltaY ** 2 || 1);
    const fraction = clamp(projection, 0, 1);
    const distance = Math.hypot(x - startX - fraction * deltaX, y - startY - fraction * deltaY);
    return distance < radiusPx && isVisible(centre) ? [{ index, fraction }] : [];
  });
  return matches.sort((first, second) => first.fraction - second.fraction).map(({ index }) => index);
}

/** @param {CanvasRenderingContext2D} context @param {GridEditor} editor */
export function drawSlice(context, editor) {
  if (editor.scan?.sides) drawSideLetters(context, editor.scan.sides, editor.shell.viewer.size);
  drawOutline(context, editor);
  drawPoints(context, editor);
  if (editor.outline.isEnabled) drawCorrections(context, editor);
}

/** @param {CanvasRenderingContext2D} context @param {GridEditor} editor */
function drawOutline(context, { outline, shell }) {
  const { toScreen } = shell.viewer;
  for (const { label, points } of outline.contours) {
    const path = new Path2D();
    for (const point of points) path.lineTo(...toScreen(point));
    strokePath(context, path, shell.classPicker.getColour(label), 1.25);
  }
}

/**
 * A correction is a square in its class's colour, or a black one for the background.
 * @param {CanvasRenderingContext2D} context @param {GridEditor} editor
 */
function drawCorrections(context, { labels, shell }) {
  for (const key of Object.keys(labels.items).filter(isCorrectionKey)) {
    const [x, y] = shell.viewer.toScreen(locateCorrection(key));
    const path = new Path2D();
    path.rect(x - CORRECTION_RADIUS_PX / 2, y - CORRECTION_RADIUS_PX / 2, CORRECTION_RADIUS_PX, CORRECTION_RADIUS_PX);
    strokePath(context, path, "black", 4);
    strokePath(context, path, "white", 2);
    context.fillStyle = labels.items[key] === MISS ? "black" : shell.classPicker.getColour(labels.items[key]);
    context.fill(path);
  }
}

/**
 * Hits are rings and other points are crosshairs. Both are open in the middle, so that the voxel itself shows.
 * @param {CanvasRenderingContext2D} context @param {GridEditor} editor
 */
function drawPoints(context, editor) {
  const { viewer, classPicker } = editor.shell;
  const { toScreen, isVisible } = viewer;
  const { items, suggestions } = editor.labels;
  const radiusPx = Math.min(computeSpacingPx(editor) / 4, MAX_MARKER_RADIUS_PX);
  const unlabelledPath = new Path2D();
  const missPath = new Path2D();
  for (const [index, centre] of getPointCentres(editor.section).entries()) {
    if (!isVisible(centre)) continue;
    const label = items[index] ?? suggestions[index];
    if (!label) {
      addCrosshair(items.done || label === MISS ? missPath : unlabelledPath, toScreen(centre), radiusPx);
      continue;
    }
    const isConfirmed = index in items;
    context.setLineDash(isConfirmed ? [] : [3, 2]);
    context.lineWidth = isConfirmed ? 2 : 1.5;
    context.strokeStyle = classPicker.getColour(label);
    context.beginPath();
    context.arc(...toScreen(centre), radiusPx, 0, 2 * Math.PI);
    context.stroke();
  }
  context.setLineDash([]);
  strokePath(context, unlabelledPath, "#00000070", 2.5); // a halo, for bright tissue
  strokePath(context, unlabelledPath, "#ffd84dd0", 1);
  strokePath(context, missPath, "#ff69b480", 1);
}

/** @param {CanvasRenderingContext2D} context @param {string[]} sides of the left and top edges @param {Point} size */
function drawSideLetters(context, [left, top], [width, height]) {
  context.fillStyle = "#ffd84d";
  context.font = "bold 15px sans-serif";
  context.fillText(left, 8, height / 2);
  context.fillText(top, width / 2, 18);
}

/** @param {Path2D} path @param {Point} centre @param {number} radius */
function addCrosshair(path, [x, y], radius) {
  for (const sign of [-1, 1]) {
    path.moveTo(x + (sign * radius) / 2, y);
    path.lineTo(x + sign * radius, y);
    path.moveTo(x, y + (sign * radius) / 2);
    path.lineTo(x, y + sign * radius);
  }
}

/** @param {CanvasRenderingContext2D} context @param {Path2D} path @param {string} colour @param {number} width */
function strokePath(context, path, colour, width) {
  context.strokeStyle = colour;
  context.lineWidth = width;
  context.stroke(path);
}

// The header and side panel of the nuclei editor.

import {
  createElement,
  formatCount,
  getElement,
  joinClassNames,
  renderChildren,
  renderLines,
  renderSelect,
} from "./dom.js";

/** @typedef {import("./tiles.js").TileEditor} TileEditor */
/**
 * @typedef {object} TileSummary
 * @property {string} unit
 * @property {string} image
 * @property {number[]} box
 * @property {boolean} done
 * @property {number} nucleus_count
 * @property {number | null} correction_count null if the tile had no suggestions
 */

const TREND_TILE_COUNT = 5;

/** @param {number} count */
const formatNuclei = (count) => formatCount(count, "nucleus", "nuclei");

/** @param {TileSummary[]} tiles */
const countNuclei = (tiles) => tiles.reduce((sum, tile) => sum + tile.nucleus_count, 0);

/** @param {TileEditor} editor */
export function renderTilePanel(editor) {
  const { tile, summaries, imageNames } = editor;
  const { progress } = editor.shell.store;
  const finished = summaries.filter(({ done }) => done);
  renderTileHeader(editor);
  getElement("progress").textContent =
    `${formatCount(finished.length, "tile")} finished, with ${formatNuclei(countNuclei(finished))}`;
  getElement("advice").textContent = progress ? formatTrainingStatus(progress.training, finished.length) : "";
  renderLines("warnings", progress?.warnings ?? []);
  renderLines("estimates", formatCorrectionTrend(finished));

  const finishedByImage = countTilesByImage(finished);
  const options = Object.entries(imageNames).map(([key, name]) => ({
    label: `${finishedByImage.get(key) ?? 0} done: ${name}`,
    value: key,
  }));
  renderSelect("input", options, tile?.image ?? "");
  renderTileList(editor);
}

/** @param {TileEditor} editor */
export function renderTileHeader(editor) {
  const { tile, imageNames } = editor;
  getElement("name").textContent = tile ? imageNames[tile.image] : "";
  getElement("position").textContent = tile ? formatNuclei(Object.keys(editor.nuclei).length) : "";
  getElement("instruction").textContent = formatInstruction(editor);
}

/** @param {TileEditor} editor */
export function renderTileList(editor) {
  const { tile, summaries, imageNames } = editor;
  const rows = summaries.map((summary) => ({ ...summary, isOpen: summary.unit === tile?.unit }));
  renderChildren("list", rows, (row) =>
    createElement("button", {
      className: joinClassNames({ done: row.done, highlighted: row.correction_count !== null, open: row.isOpen }),
      textContent: row.done ? (row.correction_count ?? "–") : "…",
      title: `${imageNames[row.image]}: ${formatNuclei(row.nucleus_count)}, ${formatTileState(row)}`,
      tabIndex: -1,
      onclick: () => editor.openUnit(row.unit),
    }),
  );
}

/** @param {TileSummary[]} tiles @returns {Map<string, number>} */
function countTilesByImage(tiles) {
  const counts = new Map();
  for (const { image } of tiles) counts.set(image, (counts.get(image) ?? 0) + 1);
  return counts;
}

/** @param {TileEditor} editor */
function formatInstruction({ tile, items, unclassifiedKeys, shell }) {
  if (!tile) return shell.isLoading ? "" : "No tile is left to label. Choose an image to review it.";
  if (items.done) return "This tile is finished. Enter opens the next one.";
  const hasOneClass = shell.classPicker.classes.length === 1;
  const target = hasOneClass ? shell.classPicker.selected.name : "nucleus";
  if (tile.is_validation) return `This is a validation tile, so it gets no suggestions. Click every ${target}.`;
  if (unclassifiedKeys.length) {
    return "Yellow nuclei have no class yet. Click one to give it the selected class; Enter asks about the rest.";
  }
  const actions = hasOneClass ? "or on one to remove it" : "or on one to reclassify or remove it";
  const neighbours = tile.neighbours?.length ? " Nuclei with a white ring belong to other tiles." : "";
  return `Dashed outlines are the model's. Click to add a ${target}, ${actions}. Then press Enter.${neighbours}`;
}

/** @param {TileSummary} summary */
function formatTileState({ done, correction_count }) {
  if (!done) return "not finished";
  return correction_count === null ? "no suggestions" : formatCount(correction_count, "correction");
}

/** @param {{state: string, message: string}} training @param {number} finishedCount */
function formatTrainingStatus({ state, message }, finishedCount) {
  if (state === "failed") return `Training failed: ${message}. It is tried again after the next tile.`;
  if (state === "training") return `${message} The model is learning from your tiles.`;
  if (state === "trained") return "The model has learnt every finished tile.";
  return finishedCount ? "Training starts once a tile with suggestions is finished with a nucleus in it." : "";
}

/** Describes how the rate of corrections has changed, which tells when to stop. @param {TileSummary[]} finished */
function formatCorrectionTrend(finished) {
  const suggested = finished.filter((tile) => tile.correction_count !== null);
  const recent = suggested.slice(-TREND_TILE_COUNT);
  const previous = suggested.slice(-2 * TREND_TILE_COUNT, -TREND_TILE_COUNT);
  if (!recent.length) return [];
  const subject = recent.length > 1 ? `${recent.length} tiles` : "tile";
  const lines = [`The last ${subject} needed ${computeCorrectionRate(recent)} corrections per 100 nuclei.`];
  if (previous.length === TREND_TILE_COUNT) {
    const rate = computeCorrectionRate(previous);
    lines.push(`The ${TREND_TILE_COUNT} before needed ${rate}. Once this stops falling, you can stop.`);
  }
  return lines;
}

/** Returns corrections per 100 nuclei. @param {TileSummary[]} tiles */
function computeCorrectionRate(tiles) {
  const correctionCount = tiles.reduce((sum, tile) => sum + Number(tile.correction_count), 0);
  return Math.round((100 * correctionCount) / Math.max(countNuclei(tiles), 1));
}

/** Draws the image's thumbnail with its open and finished tiles. @param {TileEditor} editor @param {ImageBitmap | null} overview */
export function drawOverview({ tile, summaries }, overview) {
  const canvas = getElement("overview");
  const context = canvas.getContext("2d");
  if (!overview || !tile) return context.reset();
  canvas.width = overview.width;
  canvas.height = overview.height;
  context.drawImage(overview, 0, 0);
  context.lineWidth = overview.width / 120;
  const finished = summaries.filter(({ image, done }) => done && image === tile.image);
  for (const { box, unit } of [...finished, tile]) {
    const [left, top, right, bottom] = box.map((value) => (value * overview.width) / tile.image_size[0]);
    context.strokeStyle = unit === tile.unit ? "#ffd84d" : "#00c050";
    context.strokeRect(left, top, right - left, bottom - top);
  }
}

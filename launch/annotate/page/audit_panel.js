// The side panel of the audit editor: the estimates so far, and how many more tiles a precision needs.

import { formatCount, getElement, renderTable } from "./dom.js";
import { renderTileHeader, renderTileList } from "./tile_panel.js";

/**
 * A row of audit.csv. Null stands for a value that the sample cannot support yet.
 * @typedef {object} Estimate
 * @property {string} class
 * @property {number} count
 * @property {number | null} count_low
 * @property {number | null} count_high
 * @property {number | null} percent
 * @property {number | null} percent_low
 * @property {number | null} percent_high
 * @property {number} tiles
 * @property {Record<string, number | null>} [required_counts] the sample size by precision, in per cent
 */

/** @param {import("./audit.js").AuditEditor} editor @param {number} extendedCount the plan that the button offers */
export function renderAuditPanel(editor, extendedCount) {
  renderTileHeader(editor);
  renderTileList(editor);
  const { progress } = editor.shell.store;
  if (!progress) return;
  const { finished_count, planned_count, max_count, min_interval_count, estimates, image_estimates } = progress;
  const isComplete = finished_count === planned_count;
  getElement("progress").textContent = `${finished_count} of ${formatCount(planned_count, "tile")} audited`;
  if (isComplete) getElement("instruction").textContent = `${editor.noTileNotice}.`;
  getElement("extend").hidden = !isComplete || planned_count === max_count;
  getElement("extend").textContent = `Plan ${formatCount(extendedCount - planned_count, "more tile")}`;
  getElement("advice").textContent =
    finished_count < Math.min(min_interval_count, max_count)
      ? `Confidence intervals appear after ${min_interval_count} tiles.`
      : "The intervals are 95% confidence intervals. They hold only if you correct every tile with the same care.";

  renderEstimates("totals", "All images", estimates);
  const hasSeveralImages = Object.keys(editor.imageNames).length > 1;
  const imageTitle = `This image, from ${formatCount(image_estimates[0]?.tiles ?? 0, "tile")}`;
  renderEstimates("image-totals", imageTitle, hasSeveralImages ? image_estimates : []);
}

/** @param {string} id @param {string} title @param {Estimate[]} estimates */
function renderEstimates(id, title, estimates) {
  const rows = estimates.map((estimate) => [
    estimate.class,
    formatInterval(estimate.count, estimate.count_low, estimate.count_high, 0),
    formatInterval(estimate.percent, estimate.percent_low, estimate.percent_high, 1),
    formatRemainingTiles(estimate),
  ]);
  const header = [title, "count", estimates.length > 1 ? "%" : "", estimates[0]?.required_counts ? "more tiles" : ""];
  renderTable(id, header, rows);
}

/** @param {number | null} value @param {number | null} low @param {number | null} high @param {number} decimals */
function formatInterval(value, low, high, decimals) {
  const digits = { minimumFractionDigits: decimals, maximumFractionDigits: decimals };
  const format = (/** @type {number | null} */ number) => number?.toLocaleString("en", digits) ?? "";
  return low === null ? format(value) : `${format(value)}\n${format(low)}–${format(high)}`;
}

/** @param {Estimate} estimate */
function formatRemainingTiles({ required_counts, tiles }) {
  const requiredCount = required_counts?.[getElement("precision").value];
  if (!requiredCount) return "";
  return requiredCount > tiles ? `≈${(requiredCount - tiles).toLocaleString("en")}` : "✓";
}

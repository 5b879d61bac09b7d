// The header and side panel of the grid editor.

import {
  createElement,
  formatCount,
  getElement,
  joinClassNames,
  renderChildren,
  renderLines,
  renderSelect,
} from "./dom.js";

/** @typedef {import("./grids.js").GridEditor} GridEditor */
/** @typedef {import("./grids.js").Scan} Scan */
/** @typedef {{volume_ml: number, ce: number | null, hits: number, flags: string, touches_edge: boolean}} Estimate */

const CORRECTION_INSTRUCTION = "Shift-click what the outline misses, and Alt-click what it should leave out.";
const CUSTOM_WINDOW = "Custom window";
const SECTION_BUTTONS = '#finish, [data-key="["], [data-key="]"]';
const Z_95 = 1.96;
/** @type {Record<string, string>} */
const DIRECTION_NAMES = {
  inferior: "the feet",
  superior: "the head",
  posterior: "the back",
  anterior: "the front",
  left: "the patient's left",
  right: "the patient's right",
};

/** Names where the lower or the higher slice indices lie. @param {Scan} scan @param {1 | -1} direction */
export function formatDirection({ directions }, direction) {
  if (directions) return DIRECTION_NAMES[directions[direction > 0 ? 1 : 0]];
  return direction > 0 ? "the last slice" : "the first slice";
}

/** @param {GridEditor} editor */
export function renderGridPanel(editor) {
  const { scan, sectionStates } = editor;
  const doneCount = sectionStates.filter(({ isDone }) => isDone).length;
  const isComplete = doneCount === sectionStates.length;
  const scans = editor.scans.map((summary) =>
    summary.key === scan?.key ? { ...summary, done_count: doneCount } : summary,
  );
  const scanOptions = scans.map((summary) => ({ label: formatScanLabel(summary), value: summary.key }));
  renderSelect("input", scanOptions, scan?.key ?? "");
  const unreadable = scans.filter(({ error }) => error).map(({ name, error }) => `${name} cannot be read: ${error}`);
  const outlineErrors = editor.outline.error ? [`There is no outline: ${editor.outline.error}`] : [];
  renderLines("warnings", [...formatGaps(editor), ...outlineErrors, ...unreadable]);
  if (!scan) return;

  getElement("name").textContent = scan.name;
  getElement("position").textContent = formatPosition(editor, scan);
  getElement("instruction").textContent = formatInstruction(editor, isComplete);
  getElement("lower-side").textContent = formatDirection(scan, -1);
  getElement("higher-side").textContent = formatDirection(scan, 1);
  getElement("progress").textContent = formatProgress(doneCount, sectionStates.length);
  for (const button of document.querySelectorAll(SECTION_BUTTONS)) {
    button.toggleAttribute("disabled", !sectionStates.length);
  }
  const advice = editor.progress?.advice;
  getElement("advice").textContent = advice ? `For about 200 hits, lay grids with ${advice}` : "";
  renderWindows(editor, scan);
  renderEstimates(editor, scan, isComplete);
  renderSections(editor);
}

/** @param {number} doneCount @param {number} sectionCount */
function formatProgress(doneCount, sectionCount) {
  if (!sectionCount) return "This scan has no grid";
  if (doneCount === sectionCount) return "Volume: every section is done";
  return `Volume so far: ${doneCount} of ${sectionCount} done`;
}

/** @param {import("./grids.js").ScanSummary} summary */
function formatScanLabel({ name, error, done_count, section_count }) {
  if (error) return `⚠ ${name}`;
  if (!section_count) return name;
  return done_count === section_count ? `✓ ${name}` : `${done_count}/${section_count} ${name}`;
}

/** @param {GridEditor} editor @param {Scan} scan */
function formatPosition({ slice }, scan) {
  const index = scan.sections.indexOf(slice);
  const offGrid = scan.sections.length ? "Between sections" : "No grid";
  const section = index < 0 ? offGrid : `Section ${index + 1} of ${scan.sections.length}`;
  const imageNumber = scan.image_numbers ? `, image ${scan.image_numbers[slice]}` : "";
  const directions = `← towards ${formatDirection(scan, -1)}, → towards ${formatDirection(scan, 1)}`;
  return `${section} (slice ${slice}${imageNumber}). ${directions}`;
}

/** @param {GridEditor} editor @param {boolean} isComplete */
function formatInstruction({ scan, section, labels, progress, isAwaitingSuggestions }, isComplete) {
  const { state, reason } = progress?.suggestions ?? {};
  if (!scan?.sections.length) {
    if (state === "pending") return "The model is segmenting this scan. Its outline will appear here.";
    return state === "failed" ? `The model has no outline for this scan: ${reason}` : CORRECTION_INSTRUCTION;
  }
  if (isComplete) return `This scan is finished. ${CORRECTION_INSTRUCTION}`;
  if (!section || labels.items.done) return "";
  if (section.suggestions) return "Dashed rings are the model's suggestions. Enter confirms them.";
  if (isAwaitingSuggestions) return "The model is computing suggestions for this scan. They will appear here.";
  if (state === "validation") return "This is a validation scan, so it gets no suggestions.";
  return state === "failed" ? `The model has no suggestions for this scan: ${reason}` : "";
}

/** @param {GridEditor} editor */
function formatGaps({ scan, progress }) {
  return (scan?.classes ?? []).flatMap(({ name }, classIndex) => {
    /** @type {number[]} */
    const indices = progress?.gaps[classIndex] ?? [];
    if (!indices.length) return [];
    const sections = `${indices.length > 1 ? "sections" : "section"} ${indices.map((index) => index + 1).join(", ")}`;
    return [`${name}: check ${sections}, finished as empty between sections with hits.`];
  });
}

/** A custom window has an entry of its own, so that choosing its preset is a change. @param {GridEditor} editor @param {Scan} scan */
function renderWindows({ window, isWindowCustom }, scan) {
  const names = scan.windows.map(({ name }) => name);
  if (isWindowCustom) names.push(CUSTOM_WINDOW);
  const options = names.map((name) => ({ label: name, value: name }));
  renderSelect("window", options, isWindowCustom ? CUSTOM_WINDOW : window.name);
}

/** @param {GridEditor} editor @param {Scan} scan @param {boolean} isComplete */
function renderEstimates({ progress, shell }, scan, isComplete) {
  /** @type {Estimate[]} */
  const estimates = progress?.estimates ?? [];
  const rows = estimates.map((estimate, index) => ({
    text: `${scan.classes[index].name}: ${formatEstimate(estimate, isComplete)}`,
    colour: shell.classPicker.getColour(scan.classes[index].value),
  }));
  renderChildren("estimates", rows, ({ text, colour }) => {
    const item = createElement("li", { textContent: text });
    item.style.borderColor = colour;
    return item;
  });
}

/** @param {Estimate} estimate @param {boolean} isComplete */
function formatEstimate({ volume_ml, ce, hits, flags, touches_edge }, isComplete) {
  const margin = ce === null ? "" : ` ± ${formatNumber(Z_95 * ce * volume_ml, 3)}`;
  const edgeWarning = touches_edge ? "may reach past the scan's edge" : "";
  const warning = isComplete ? flags : edgeWarning;
  const summary = `${formatNumber(volume_ml, 4)}${margin} mL, ${formatCount(hits, "hit")}`;
  return warning ? `${summary}; ${warning}` : summary;
}

/** @param {number} value @param {number} digitCount significant digits */
const formatNumber = (value, digitCount) => String(Number(value.toPrecision(digitCount)));

/** @param {GridEditor} editor */
function renderSections(editor) {
  const gaps = new Set(editor.progress?.gaps.flat());
  const rows = editor.sectionStates.map((state, index) => ({
    ...state,
    isOpen: state.slice === editor.slice,
    isGap: gaps.has(index),
  }));
  renderChildren("list", rows, ({ unit, isDone, hasHits, isOpen, isGap }, index) =>
    createElement("button", {
      className: joinClassNames({ done: isDone, highlighted: hasHits, open: isOpen, gap: isGap }),
      title: `Section ${index + 1}: ${isDone ? "done" : "not done"}`,
      tabIndex: -1,
      onclick: () => editor.openUnit(unit),
    }),
  );
}

// Dispatches key presses to the viewer, the class picker and the editor's shortcuts.

/** @typedef {import("./shell.js").Shell} Shell */

const ZOOM_STEP = 1.4;
/** @type {Record<string, [number, number]>} */
const PAN_STEPS_PX = { arrowleft: [80, 0], arrowright: [-80, 0], arrowup: [0, 80], arrowdown: [0, -80] };

/** @param {Shell} shell */
export function installKeyboardHandlers(shell) {
  const { viewer } = shell;
  /** @param {number} brightness @param {number} contrast @param {KeyboardEvent} [event] */
  const adjustDisplayRange = (brightness, contrast, event) => {
    const sign = event?.shiftKey ? -1 : 1;
    viewer.adjustDisplayRange(sign * brightness, sign * contrast);
    viewer.onDisplayRangeChange();
  };
  shell.addShortcuts({
    z: (event) => shell.applyHistoryStep(event?.shiftKey ? "redo" : "undo"),
    y: () => shell.applyHistoryStep("redo"),
    "+": () => viewer.zoomBy(ZOOM_STEP),
    "=": () => viewer.zoomBy(ZOOM_STEP),
    "-": () => viewer.zoomBy(1 / ZOOM_STEP),
    0: () => shell.resetView(),
    b: (event) => adjustDisplayRange(0.08, 0, event),
    c: (event) => adjustDisplayRange(0, 0.15, event),
  });
  onkeydown = (event) => handleKeyDown(shell, event);
  onkeyup = (event) => setHeldKey(shell, event.key.toLowerCase(), false);
  onblur = () => ["h", " "].forEach((key) => setHeldKey(shell, key, false));
  // A control that kept the focus would consume the next Enter or arrow key.
  document.onclick = (event) => /** @type {HTMLElement} */ (event.target).closest("button")?.blur();
  document.onchange = (event) => /** @type {HTMLElement} */ (event.target).blur();
}

/** Returns whether `key` is one that acts while held. @param {Shell} shell @param {string} key @param {boolean} isDown */
function setHeldKey({ viewer }, key, isDown) {
  if (key === " ") viewer.isPanKeyDown = isDown;
  else if (key === "h") viewer.isOverlayHidden = isDown;
  else return false;
  viewer.draw();
  return true;
}

/** @param {Shell} shell @param {KeyboardEvent} event */
function handleKeyDown(shell, event) {
  const key = event.key.toLowerCase();
  const target = /** @type {HTMLElement} */ (event.target);
  if (key === "enter" && event.repeat) return event.preventDefault();
  if (isBrowserKey(event, key) || document.querySelector("dialog[open]")) return;
  if (key === "enter" && target.matches("button")) return; // it was focused with Tab
  if (target.matches("select") && !["tab", "shift"].includes(key)) target.blur(); // its list was opened and closed
  if (setHeldKey(shell, key, true) || dispatchKey(shell, key, event)) event.preventDefault();
}

/** @param {KeyboardEvent} event @param {string} key */
function isBrowserKey(event, key) {
  const hasCommandModifier = (event.ctrlKey || event.metaKey) && !event.getModifierState("AltGraph");
  return (hasCommandModifier && key !== "z" && key !== "y") || (event.altKey && key.startsWith("arrow"));
}

/** Returns whether the page uses the key. @param {Shell} shell @param {string} key @param {KeyboardEvent} event */
function dispatchKey(shell, key, event) {
  if (shell.viewer.gesture) return key in shell.shortcuts;
  if (event.shiftKey && key in PAN_STEPS_PX) {
    shell.viewer.panBy(...PAN_STEPS_PX[key]);
    return true;
  }
  if (!event.repeat && shell.classPicker.selectByShortcut(key)) return true; // in the gallery, it labels
  if (!(key in shell.shortcuts)) return false;
  if (!(event.repeat && shell.isLoading)) shell.shortcuts[key](event); // a held key must not outrun the display
  return true;
}

// An image with an annotation overlay: zoom, pan, brightness and contrast, and the recognition of pointer gestures.

import { clamp } from "./dom.js";

/** @typedef {[number, number]} Point */
/** @typedef {{shiftKey: boolean, altKey: boolean}} Modifiers */
/**
 * What the primary button does. Points are in bitmap pixels.
 * @typedef {object} Tool
 * @property {() => boolean} canEdit called when the button is pressed
 * @property {(point: Point, modifiers: Modifiers) => void} handleClick
 * @property {(point: Point, modifiers: Modifiers) => boolean} beginStroke returns false if the drag should pan
 * @property {(point: Point) => void} extendStroke
 * @property {(shouldSave: boolean) => void} endStroke
 */
/** @typedef {{kind: "click" | "stroke" | "pan" | "contrast", position: Point, modifiers: Modifiers}} Gesture */

const MAX_ZOOM = 40;
const DRAG_THRESHOLD_PX = 6;
const DOUBLE_CLICK_MS = 450;
const SCROLL_STEP_PX = 50;

export class Viewer {
  /** @type {ImageBitmap | null} */
  bitmap = null;
  /** @type {Point} */
  pixelSize = [1, 1]; // width and height, in any unit
  /** @type {Point} */
  centre = [0, 0];
  zoom = 1; // 1 fits the bitmap
  /** @type {Point} */
  displayRange = [0, 1]; // the bitmap values that are shown as black and white
  isOverlayHidden = false;
  isPanKeyDown = false;
  /** @type {Gesture | null} */
  gesture = null;
  /** @type {Tool | null} */
  tool = null;
  /** @type {(context: CanvasRenderingContext2D) => void} */
  drawOverlay = () => {};
  /** @type {((steps: number) => void) | null} */
  onScroll = null; // without it, the wheel zooms
  onDisplayRangeChange = () => {};
  #scrolledPx = 0;
  #lastClick = { time: 0, position: [0, 0] };

  /** @param {HTMLCanvasElement} imageCanvas @param {HTMLCanvasElement} overlayCanvas */
  constructor(imageCanvas, overlayCanvas) {
    this.imageCanvas = imageCanvas;
    this.overlayCanvas = overlayCanvas;
    overlayCanvas.onpointerdown = (event) => this.#handlePointerDown(event);
    overlayCanvas.onpointermove = (event) => this.#handlePointerMove(event);
    overlayCanvas.onpointerup = () => this.#endGesture(true);
    overlayCanvas.onpointercancel = () => this.#endGesture(false);
    overlayCanvas.oncontextmenu = (event) => event.preventDefault();
    overlayCanvas.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
    // A button over the image disappears at its first click, which would leave the second one to the image.
    document.addEventListener("click", ({ target, clientX, clientY }) => {
      if (target === overlayCanvas) return;
      const { left, top } = overlayCanvas.getBoundingClientRect();
      this.#lastClick = { time: Date.now(), position: [clientX - left, clientY - top] };
    });
    new ResizeObserver(() => this.draw()).observe(overlayCanvas);
  }

  /** In screen pixels. @returns {Point} */
  get size() {
    return [this.overlayCanvas.clientWidth, this.overlayCanvas.clientHeight];
  }

  /** Screen pixels per bitmap pixel, in x and y. @returns {Point} */
  get scale() {
    const width = (this.bitmap?.width ?? 1) * this.pixelSize[0];
    const height = (this.bitmap?.height ?? 1) * this.pixelSize[1];
    const perUnit = this.zoom * Math.min(this.size[0] / width, this.size[1] / height);
    return [perUnit * this.pixelSize[0], perUnit * this.pixelSize[1]];
  }

  /** Converts bitmap to screen coordinates, until the view changes. @returns {(point: number[]) => Point} */
  get toScreen() {
    const [scaleX, scaleY] = this.scale;
    const left = this.size[0] / 2 - this.centre[0] * scaleX;
    const top = this.size[1] / 2 - this.centre[1] * scaleY;
    return ([x, y]) => [left + x * scaleX, top + y * scaleY];
  }

  /** Tests whether a bitmap point is on screen, until the view changes. @returns {(point: number[]) => boolean} */
  get isVisible() {
    const { toScreen } = this;
    const [width, height] = this.size;
    return (point) => {
      const [x, y] = toScreen(point);
      return x > -1 && y > -1 && x < width + 1 && y < height + 1;
    };
  }

  /** @param {Point} position on the screen @returns {Point} */
  toBitmap([x, y]) {
    const [left, top] = this.toScreen([0, 0]);
    const [scaleX, scaleY] = this.scale;
    return [(x - left) / scaleX, (y - top) / scaleY];
  }

  fitBitmap() {
    this.zoom = 1;
    this.centre = [(this.bitmap?.width ?? 0) / 2, (this.bitmap?.height ?? 0) / 2];
    this.draw();
  }

  /** @param {number} factor @param {Point} [anchor] the screen position that stays fixed */
  zoomBy(factor, anchor = [this.size[0] / 2, this.size[1] / 2]) {
    const before = this.toBitmap(anchor);
    this.zoom = clamp(this.zoom * factor, 1, MAX_ZOOM);
    const after = this.toBitmap(anchor);
    this.centre = [this.centre[0] + before[0] - after[0], this.centre[1] + before[1] - after[1]];
    this.draw();
  }

  /** In screen pixels. @param {number} deltaX @param {number} deltaY */
  panBy(deltaX, deltaY) {
    const x = this.centre[0] - deltaX / this.scale[0];
    const y = this.centre[1] - deltaY / this.scale[1];
    this.centre = [clamp(x, 0, this.bitmap?.width ?? 0), clamp(y, 0, this.bitmap?.height ?? 0)];
    this.draw();
  }

  /** Both arguments are relative to the current range. @param {number} brightness @param {number} contrast */
  adjustDisplayRange(brightness, contrast) {
    const [low, high] = this.displayRange;
    const middle = (low + high) / 2 - brightness * (high - low);
    const halfWidth = ((high - low) / 2) * Math.exp(-contrast);
    this.displayRange = [middle - halfWidth, middle + halfWidth];
    this.draw();
  }

  draw() {
    const imageContext = clearCanvas(this.imageCanvas);
    const overlayContext = clearCanvas(this.overlayCanvas);
    if (!this.bitmap) return;
    const [low, high] = this.displayRange;
    const sum = Math.max(low + high, 0.02);
    const isIdentity = low === 0 && high === 1;
    this.imageCanvas.style.filter = isIdentity ? "" : `brightness(${1 / sum}) contrast(${sum / (high - low)})`;
    const [left, top] = this.toScreen([0, 0]);
    const [scaleX, scaleY] = this.scale;
    imageContext.drawImage(this.bitmap, left, top, this.bitmap.width * scaleX, this.bitmap.height * scaleY);
    if (!this.isOverlayHidden) this.drawOverlay(overlayContext);
  }

  /** @param {PointerEvent} event */
  #handlePointerDown({ button, offsetX, offsetY, pointerId, shiftKey, altKey }) {
    if (this.gesture) return;
    /** @type {Gesture["kind"]} */
    let kind = "pan";
    if (button === 2) kind = "contrast";
    else if (button === 0 && !this.isPanKeyDown && this.tool?.canEdit()) kind = "click";
    this.gesture = { kind, position: [offsetX, offsetY], modifiers: { shiftKey, altKey } };
    this.overlayCanvas.setPointerCapture(pointerId);
  }

  /** @param {PointerEvent} event */
  #handlePointerMove({ offsetX, offsetY }) {
    const { gesture } = this;
    if (!gesture) return;
    const deltaX = offsetX - gesture.position[0];
    const deltaY = offsetY - gesture.position[1];
    if (gesture.kind === "click") {
      if (Math.hypot(deltaX, deltaY) < DRAG_THRESHOLD_PX) return;
      gesture.kind = this.tool?.beginStroke(this.toBitmap(gesture.position), gesture.modifiers) ? "stroke" : "pan";
    }
    gesture.position = [offsetX, offsetY];
    if (gesture.kind === "stroke") this.tool?.extendStroke(this.toBitmap(gesture.position));
    if (gesture.kind === "pan") this.panBy(deltaX, deltaY);
    if (gesture.kind === "contrast") this.adjustDisplayRange(-deltaY / 400, -deltaX / 300);
  }

  /** @param {boolean} isCompleted false if the browser cancelled the gesture */
  #endGesture(isCompleted) {
    const { gesture } = this;
    this.gesture = null;
    if (gesture?.kind === "click" && isCompleted) this.#handleClick(gesture);
    if (gesture?.kind === "stroke") this.tool?.endStroke(isCompleted);
    if (gesture?.kind === "contrast") this.onDisplayRangeChange();
  }

  /** A double-click counts once, as its second click would reverse the first. @param {Gesture} gesture */
  #handleClick({ position, modifiers }) {
    const previous = this.#lastClick;
    this.#lastClick = { time: Date.now(), position };
    const distance = Math.hypot(position[0] - previous.position[0], position[1] - previous.position[1]);
    if (Date.now() - previous.time < DOUBLE_CLICK_MS && distance < DRAG_THRESHOLD_PX) return;
    this.tool?.handleClick(this.toBitmap(position), modifiers);
  }

  /** @param {WheelEvent} event */
  #handleWheel(event) {
    event.preventDefault();
    if (this.gesture) return;
    const deltaPx = clamp(event.deltaY * (event.deltaMode ? 40 : 1), -100, 100);
    if (!this.onScroll || event.ctrlKey || event.metaKey) {
      this.zoomBy(Math.exp(-deltaPx / 400), [event.offsetX, event.offsetY]);
      return;
    }
    this.#scrolledPx += deltaPx; // a trackpad sends many small events
    if (Math.abs(this.#scrolledPx) < SCROLL_STEP_PX) return;
    this.onScroll(Math.sign(this.#scrolledPx));
    this.#scrolledPx = 0;
  }
}

/** Returns a blank context at the device's resolution, in CSS pixels. @param {HTMLCanvasElement} canvas */
function clearCanvas(canvas) {
  const width = Math.round(canvas.clientWidth * devicePixelRatio);
  const height = Math.round(canvas.clientHeight * devicePixelRatio);
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.reset();
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}

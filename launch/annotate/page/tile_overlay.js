// Drawing a tile's frame and nuclei, and hit testing.

/** @typedef {import("./tiles.js").TileEditor} TileEditor */
/** @typedef {import("./viewer.js").Point} Point */

const HIT_RADIUS_PX = 7;
const HIT_CANDIDATE_COUNT = 4;
const DOT_RADIUS_PX = 2.2;
const NEIGHBOUR_RADIUS_PX = 4;
const hitTestContext = /** @type {OffscreenCanvasRenderingContext2D} */ (new OffscreenCanvas(1, 1).getContext("2d"));

/** @param {string} key as "x,y" */
export const parsePointKey = (key) => key.split(",").map(Number);

/** @param {string} key */
export const getPixelCentre = (key) => parsePointKey(key).map((index) => index + 0.5);

/** @param {number[][] | undefined} outline @param {(point: number[]) => Point} toScreen */
function createOutlinePath(outline, toScreen) {
  const path = new Path2D();
  for (const vertex of outline ?? []) path.lineTo(...toScreen(vertex));
  path.closePath();
  return path;
}

/** @param {import("./tiles.js").Tile} tile @param {(point: number[]) => Point} toScreen */
function createFramePath({ box: [left, top, right, bottom], rings }, toScreen) {
  const corners = [
    [left, top],
    [right, top],
    [right, bottom],
    [left, bottom],
  ];
  const path = new Path2D();
  for (const ring of rings ?? [corners]) path.addPath(createOutlinePath(ring, toScreen));
  return path;
}

/** @param {import("./tiles.js").Tile} tile @param {number[]} pixel its indices in the image */
export function isInFrame(tile, [x, y]) {
  const path = createFramePath(tile, (point) => [point[0] - x, point[1] - y]);
  return hitTestContext.isPointInPath(path, 0.5, 0.5, "evenodd");
}

/** Returns the key of the nearest nucleus whose dot or outline is at a screen position. @param {TileEditor} editor @param {Point} position */
export function findNucleus({ tile, nuclei, toScreen }, [x, y]) {
  const candidates = Object.keys(nuclei).map((key) => {
    const [dotX, dotY] = toScreen(getPixelCentre(key));
    return { key, distance: Math.hypot(dotX - x, dotY - y) };
  });
  candidates.sort((first, second) => first.distance - second.distance);
  /** @param {{key: string, distance: number}} candidate */
  const isHit = ({ key, distance }) =>
    distance < HIT_RADIUS_PX || hitTestContext.isPointInPath(createOutlinePath(tile?.outlines[key], toScreen), x, y);
  return candidates.slice(0, HIT_CANDIDATE_COUNT).find(isHit)?.key;
}

/** Unconfirmed suggestions are dashed. @param {CanvasRenderingContext2D} context @param {TileEditor} editor */
export function drawTile(context, { tile, items, nuclei, toScreen, shell }) {
  if (!tile) return;
  const frame = createFramePath(tile, toScreen);
  const margin = new Path2D(frame);
  margin.rect(0, 0, ...shell.viewer.size);
  context.fillStyle = "#00000055";
  context.fill(margin, "evenodd");
  context.strokeStyle = "#ffd84d";
  context.lineWidth = 1.5;
  context.stroke(frame);
  context.strokeStyle = "#fff";
  for (const [x, y] of tile.neighbours ?? []) {
    context.beginPath();
    context.arc(...toScreen([x + 0.5, y + 0.5]), NEIGHBOUR_RADIUS_PX, 0, 2 * Math.PI);
    context.stroke();
  }

  const unconfirmed = items.done ? {} : JSON.parse(String(items.offered ?? "{}"));
  for (const [key, className] of Object.entries(nuclei)) {
    context.fillStyle = context.strokeStyle = shell.classPicker.getColour(className);
    context.setLineDash(unconfirmed[key] === className ? [5, 3] : []);
    context.stroke(createOutlinePath(tile.outlines[key], toScreen));
    context.beginPath();
    context.arc(...toScreen(getPixelCentre(key)), DOT_RADIUS_PX, 0, 2 * Math.PI);
    context.fill();
  }
}

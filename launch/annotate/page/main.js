import { getErrorMessage, getJson } from "./api.js";
import { AuditEditor } from "./audit.js";
import { getElement } from "./dom.js";
import { GalleryEditor } from "./gallery.js";
import { GridEditor } from "./grids.js";
import { Shell } from "./shell.js";
import { TileEditor } from "./tiles.js";

/** @type {Record<string, typeof GalleryEditor | typeof GridEditor | typeof TileEditor>} */
const EDITORS = { audit: AuditEditor, gallery: GalleryEditor, grids: GridEditor, tiles: TileEditor };

try {
  const description = await getJson("project");
  const Editor = EDITORS[description.kind];
  const editor = new Editor(new Shell(description), description);
  Object.assign(window, { editor }); // for tests and benchmarks
} catch (error) {
  getElement("problem").hidden = false;
  getElement("error").textContent = `${getErrorMessage(error)}.`;
}

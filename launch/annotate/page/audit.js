// The audit editor: the nuclei editor on a random sample of tiles, which are finished in their order.

import { ignoreError, postJson } from "./api.js";
import { renderAuditPanel } from "./audit_panel.js";
import { getElement } from "./dom.js";
import { TileEditor } from "./tiles.js";

const MIN_EXTENSION_COUNT = 20;

export class AuditEditor extends TileEditor {
  /** @param {ConstructorParameters<typeof TileEditor>} parameters */
  constructor(...parameters) {
    super(...parameters);
    const { shell } = this;
    const explainOrder = () => shell.showNotice("An audit's tiles come in a random order, and none can be skipped");
    shell.addShortcuts({ s: explainOrder, n: explainOrder, p: explainOrder });
    getElement("overview").onclick = explainOrder;
    getElement("precision").value = shell.position.precision ?? "10";
    getElement("precision").onchange = () => {
      shell.savePosition({ precision: getElement("precision").value });
      shell.render();
    };
    getElement("extend").onclick = () => this.extendPlan();
  }

  /** The finished tiles and the first unfinished one, as this tab has edited them. */
  get summaries() {
    const summaries = listTiles(this.shell.store);
    const nextIndex = summaries.findIndex(({ done }) => !done);
    return nextIndex < 0 ? summaries : summaries.slice(0, nextIndex + 1);
  }

  get noTileNotice() {
    return "The planned tiles are finished. Plan more, or press Ctrl-C in the terminal for the next steps";
  }

  async selectFirstUnit() {
    await this.shell.store.fetchState(null);
    return this.summaries.at(-1)?.unit ?? null;
  }

  /** Over a slow link the list can run out before the plan does, so it is then fetched again. */
  async takeNextUnit() {
    const findNextUnit = () => this.summaries.find(({ done }) => !done)?.unit ?? null;
    while (!findNextUnit() && this.summaries.length < this.shell.store.progress.planned_count) {
      await this.shell.store.fetchState(null);
    }
    return findNextUnit();
  }

  prefetchUnits() {
    for (const { unit, done } of listTiles(this.shell.store)) {
      if (!done && unit !== this.tile?.unit) this.loadTile(unit).catch(ignoreError);
    }
  }

  renderProgress() {
    renderAuditPanel(this, this.computeExtendedCount());
  }

  /** Returns the plan that the button offers: enough for one more class to reach the chosen precision. */
  computeExtendedCount() {
    const { estimates = [], planned_count = 0, max_count = 0 } = this.shell.store.progress ?? {};
    const precision = getElement("precision").value;
    const requiredCounts = Array.from(estimates, ({ required_counts }) => Number(required_counts[precision]));
    const unmetCounts = requiredCounts.filter((count) => count > planned_count);
    const requiredCount = unmetCounts.length ? Math.min(...unmetCounts) : 0;
    return Math.min(Math.max(requiredCount, planned_count + MIN_EXTENSION_COUNT), max_count);
  }

  extendPlan() {
    return this.openTile(async () => {
      await postJson("plan", { tile_count: this.computeExtendedCount() });
      return this.selectFirstUnit();
    });
  }
}

/** @param {import("./store.js").Store} store @returns {import("./tile_panel.js").TileSummary[]} */
function listTiles(store) {
  /** @type {import("./tile_panel.js").TileSummary[]} */
  const summaries = store.progress?.tiles ?? [];
  const editedUnits = new Set(store.outbox.flatMap((edit) => Object.keys(edit.units)));
  return summaries.map((summary) =>
    editedUnits.has(summary.unit) ? { ...summary, done: Boolean(store.getItems(summary.unit).done) } : summary,
  );
}

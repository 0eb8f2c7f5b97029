// The approvals that last, each of which can be withdrawn.

import { ask, button } from "./api.js";
import { ARMING_MS, badge, byId, localTime, make, showItems } from "./dom.js";
import { commandOf, listOfFacts } from "./tickets.js";

/** @typedef {{card: import("./tickets.js").Card, by: string, until: string | null}} Lease */

let listed = "";
let movedAt = 0;

/** @param {Lease} lease */
function itemOf({ card, by, until }) {
  /** @param {MouseEvent} click */
  const withdraw = async (click) => {
    if (click.detail > 1 || performance.now() - movedAt < ARMING_MS) return;
    await ask(`/approval/${card.id}/resolve`, { decision: "REJECT" });
    byId("permissions-title").focus({ preventScroll: true });
    await showPermissions();
  };
  const meta = make("div", "meta", badge(until ? `until ${localTime(until)}` : "always", "good"), make("span", "faint", `given by ${by}`));
  const actions = make("div", "actions", button("Withdraw", "danger", withdraw));
  return make("li", "panel lease", meta, make("h3", "", card.why[0]), commandOf(card), listOfFacts(card.facts), actions);
}

export async function showPermissions() {
  /** @type {{leases: Lease[]}} */
  const { leases } = await ask("/operator/leases");
  const ids = leases.map((lease) => lease.card.id).join();
  if (ids !== listed) [listed, movedAt] = [ids, performance.now()];
  showItems(byId("leases"), leases, (lease) => lease.card.id, itemOf);
  byId("no-leases").hidden = leases.length > 0;
}

// The health of the MCP servers and agents that aforge fronts.

import { ask } from "./api.js";
import { badge, byId, make, setBadge, toneOf } from "./dom.js";

/** @typedef {{status: string, tools: number, latency_ms: number | null, error: string | null}} Organ */

export async function showFederation() {
  /** @type {{verdict: string, organs: Record<string, Organ>}} */
  const { verdict, organs } = await ask("/api/federation-probe");
  const items = Object.entries(organs).map(([name, organ]) => {
    const state = organ.error ?? `${organ.tools} tools, ${organ.latency_ms?.toFixed(1)} ms`;
    return make("li", "", badge(organ.status), ` ${name} `, make("span", "faint", state));
  });
  setBadge(byId("federation"), verdict, toneOf(verdict));
  byId("organs").replaceChildren(...items);
  byId("servers").hidden = items.length === 0;
}

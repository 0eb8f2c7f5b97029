// The list of all that has happened, newest first, and its filters.

import { current, setFields } from "./address.js";
import { ask, attempt, onSubmit } from "./api.js";
import { showCharts } from "./charts.js";
import { byId, showItems } from "./dom.js";
import { rowOf } from "./rows.js";

const FILTERS = ["verdict", "text", "actor", "session", "path", "since", "until"];

/** The filters as they were typed, or null until the list is first shown. @type {string | null} */
let typed = null;
let query = new URLSearchParams();
/** @type {import("./rows.js").Row[]} */
let rows = [];
let older = "";

/**
 * Turns a date or a time of day, which the person means in the browser's zone, into a moment. Others, such as 2h, stay.
 * @param {string} given @param {boolean} isEnd
 */
function inOwnZone(given, isEnd) {
  const text = given.trim().toLowerCase();
  const daysAgo = ["today", "yesterday"].indexOf(text);
  const isDay = daysAgo >= 0 || /^\d{4}-\d\d-\d\d$/.test(text);
  if (!isDay && !/^\d{4}-\d\d-\d\d[ t]\d\d:\d\d(:\d\d)?$/.test(text)) return given;
  const time = daysAgo >= 0 ? new Date() : new Date(isDay ? `${text}T00:00` : text.replace(/[ t]/, "T"));
  if (daysAgo > 0) time.setDate(time.getDate() - daysAgo);
  if (isDay && isEnd) time.setHours(23, 59, 59, 999);
  if (isDay && !isEnd) time.setHours(0, 0, 0, 0);
  return Number.isNaN(time.getTime()) ? given : time.toISOString();
}

/** Starts the list afresh if the address has other filters than it. */
function followAddress() {
  const fields = new URLSearchParams(FILTERS.map((name) => [name, current().fields.get(name) ?? ""]));
  if (fields.toString() === typed) return;
  typed = fields.toString();
  for (const [name, value] of fields) {
    /** @type {HTMLInputElement} */ (byId("filters").querySelector(`[name=${name}]`)).value = value;
  }
  fields.set("since", inOwnZone(fields.get("since") ?? "", false));
  fields.set("until", inOwnZone(fields.get("until") ?? "", true));
  query = fields;
  rows = [];
  byId("rows").replaceChildren();
}

/** Shows the newest rows above those that are there already, or with `before` an older page below them. */
async function showPage(before = "") {
  const asked = query;
  /** @type {{rows: import("./rows.js").Row[], older: string | null}} */
  const page = await ask(`/operator/timeline?${asked}&before=${before}`);
  if (asked !== query || (before && before !== older)) return;
  const fresh = new Set(page.rows.map((row) => row.line.id));
  const others = rows.filter((row) => !fresh.has(row.line.id));
  // With nothing in common, there may be a gap between the two.
  const joins = others.length < rows.length;
  if (before || !joins) older = page.older ?? "";
  rows = before ? [...others, ...page.rows] : [...page.rows, ...(joins ? others : [])];
  showItems(byId("rows"), rows, (row) => row.line.id, (row) => rowOf(row));
  byId("no-rows").hidden = rows.length > 0;
  if (!older && document.activeElement === byId("older")) byId("rows").focus({ preventScroll: true });
  byId("older").hidden = !older;
}

export async function showTimeline() {
  followAddress();
  await Promise.all([showPage(), showCharts(query)]);
}

onSubmit("filters", (fields) => setFields(Object.fromEntries(fields)));
byId("older").addEventListener("click", () => attempt(() => showPage(older)));
// Only the newest page is asked for again, and the run may be on an older one.
addEventListener("aforge-undone", (event) => {
  const id = /** @type {CustomEvent<string>} */ (event).detail;
  rows = rows.map((row) => (row.line.id === id ? { ...row, is_undone: true } : row));
});

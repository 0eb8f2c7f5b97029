// The list of sessions: a few on the first page, and all of them on a page of their own.

import { current, linkTo } from "./address.js";
import { ask, attempt } from "./api.js";
import { badge, byId, counted, factsLine, localTime, make, showItems } from "./dom.js";

/**
 * @typedef {{id: string, began: string, ended: string, runs: number, files_changed: number | null, holds: number,
 *   denials: number, failures: number, position: number}} Summary
 * @typedef {{summary: Summary, name: string, agent: string, project: string}} Session
 */

const ON_FIRST_PAGE = 3;

/** @type {Session[]} */
let sessions = [];
let older = "";

/** @param {Summary} summary */
function lengthOf({ began, ended }) {
  const seconds = Math.floor((Date.parse(ended) - Date.parse(began)) / 1000);
  if (seconds < 60) return `${seconds} s`;
  const minutes = Math.floor(seconds / 60);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** @param {Session} session */
export const titleOf = ({ agent, project }) => (project ? `${agent} in ${project}` : agent);

/** @param {Session} session */
export const timesOf = ({ summary, name }) => factsLine(localTime(summary.began), lengthOf(summary), name);

/** @param {Session} session */
export const totalsOf = ({ summary }) =>
  make(
    "div", "meta",
    badge(counted(summary.runs, "run")),
    summary.files_changed !== null && summary.files_changed > 0 && badge(`${counted(summary.files_changed, "file")} changed`, "good"),
    summary.holds > 0 && badge(counted(summary.holds, "hold"), "caution"),
    summary.failures > 0 && badge(counted(summary.failures, "failure"), "caution"),
    summary.denials > 0 && badge(counted(summary.denials, "denial"), "bad"),
  );

/** @param {Session} session */
function itemOf(session) {
  const link = Object.assign(make("a", "", titleOf(session)), { href: linkTo("sessions", session.summary.id) });
  return make("li", "", make("div", "", link, timesOf(session)), totalsOf(session));
}

/** Shows the newest sessions above those that are there already, or with `before` an older page below them. */
export async function showSessions(before = "") {
  /** @type {{sessions: Session[], older: string | null}} */
  const page = await ask(`/operator/sessions?before=${before}`);
  if (before && before !== older) return;
  const others = sessions.filter((known) => page.sessions.every((fresh) => fresh.summary.id !== known.summary.id));
  const joins = others.length < sessions.length;
  if (before || !joins) older = page.older ?? "";
  sessions = before ? [...others, ...page.sessions] : [...page.sessions, ...(joins ? others : [])];
  const isWhole = current().view === "sessions";
  showItems(byId("session-list"), isWhole ? sessions : sessions.slice(0, ON_FIRST_PAGE), (it) => it.summary.id, itemOf);
  byId("no-sessions").hidden = sessions.length > 0;
  byId("all-sessions").hidden = isWhole || sessions.length <= ON_FIRST_PAGE;
  byId("older-sessions").hidden = !isWhole || !older;
}

byId("older-sessions").addEventListener("click", () => attempt(() => showSessions(older)));

// The queue of tickets that wait for the person.

import { notifyOf, withdrawNotification } from "./alerts.js";
import { Refusal, ask, button } from "./api.js";
import { ARMING_MS, badge, byId, make, setBadge } from "./dom.js";

/**
 * @typedef {[label: string, text: string]} Labelled
 * @typedef {{id: string, verdict: string, command: string[], why: string[], facts: Labelled[], preview: string,
 *   details: Labelled[], expires: string, can_last: boolean}} Card
 */

const SETTLED_MS = 4000;
/** @type {Record<string, string>} */
const MARKS = { "+": "good", "-": "bad", "@": "faint" };

let movedAt = 0;
/** @type {Map<string, {article: HTMLElement, facts: string}>} */
const shown = new Map();

/** @param {Labelled[]} details */
function detailsOf(details) {
  /** @param {Labelled} detail */
  const toneOf = ([label, text]) => (label === "diff" ? (MARKS[text[0]] ?? "") : label === "commit" ? "bad" : label);
  const block = make("pre", "details", ...details.map((detail) => make("span", toneOf(detail), detail[1])));
  return Object.assign(block, { tabIndex: 0, hidden: details.length === 0 });
}

/** @param {Labelled[]} facts */
export const listOfFacts = (facts) => make("dl", "", ...facts.flatMap(([label, text]) => [make("dt", "", label), make("dd", "", text)]));

/** @param {Card} card */
const factsOf = (card) =>
  listOfFacts([...card.why.slice(1).map((reason) => /** @type {Labelled} */ (["also", reason])), ...card.facts, ["preview", card.preview]]);

/** @param {Card} card */
export const commandOf = (card) => make("pre", "command", ...card.command.map((line) => make("span", "", line || " ")));

/** @param {Card} card */
function ticketOf(card) {
  const note = Object.assign(make("span", "note"), { role: "status" });
  /** @param {string} decision */
  const answer = async (decision, lasts = "once") => {
    if (performance.now() - movedAt < ARMING_MS) {
      note.textContent = "The list has just moved. Check that this is the ticket you mean, and press again.";
      return;
    }
    try {
      note.textContent = (await ask(`/approval/${card.id}/resolve`, { decision, lasts })).message;
    } catch (error) {
      if (!(error instanceof Refusal) || error.status === 401) throw error;
      note.textContent = error.message;
    }
    dispatchEvent(new Event("aforge-changed"));
  };
  const until = `${card.id}, until ${new Date(card.expires).toLocaleTimeString()}`;
  const actions = make(
    "div", "actions",
    button("Deny", "danger", () => answer("REJECT")),
    button("Approve once", "primary", () => answer("APPROVE")),
    card.can_last && button("For an hour", "", () => answer("APPROVE", "hour")),
    card.can_last && button("Always", "", () => answer("APPROVE", "always")),
    note,
  );
  const meta = make("div", "meta", badge("held"), make("span", "faint", until));
  const article = make("article", "panel ticket", meta, make("h3", "", card.why[0]), commandOf(card), factsOf(card), detailsOf(card.details), actions);
  return Object.assign(article, { tabIndex: 0, ariaLabel: `Ticket ${card.id}` });
}

/** An answered ticket stays a moment, to say what became of it. @param {HTMLElement} article */
function settle(article) {
  if (article.contains(document.activeElement)) article.focus({ preventScroll: true });
  article.classList.add("settled");
  article.querySelectorAll("button").forEach((each) => (each.disabled = true));
  article.querySelectorAll(".note").forEach((note) => (note.textContent ||= "It no longer waits."));
  setTimeout(() => {
    if (article.contains(document.activeElement)) byId("queue-title").focus({ preventScroll: true });
    article.remove();
    movedAt = performance.now();
    byId("quiet").hidden = byId("tickets").childElementCount > 0;
  }, SETTLED_MS);
}

/** @param {Card[]} cards @param {number} waiting */
export function showTickets(cards, waiting) {
  for (const [id, { article }] of shown) {
    if (cards.some((card) => card.id === id)) continue;
    shown.delete(id);
    withdrawNotification(id);
    settle(article);
  }
  for (const card of cards) {
    const [known, facts] = [shown.get(card.id), JSON.stringify(card.facts)];
    const article = known?.article ?? byId("tickets").appendChild(ticketOf(card));
    if (!known) notifyOf(card, article);
    if (known && known.facts !== facts) article.querySelector("dl")?.replaceWith(factsOf(card));
    if (known?.facts !== facts) movedAt = performance.now();
    shown.set(card.id, { article, facts });
  }
  byId("quiet").hidden = byId("tickets").childElementCount > 0;
  setBadge(byId("waiting"), waiting ? String(waiting) : "", "caution");
  document.title = waiting ? `(${waiting}) aforge` : "aforge";
}

addEventListener("keydown", (event) => {
  const target = /** @type {HTMLElement} */ (event.target);
  if (event.ctrlKey || event.metaKey || event.altKey || target.closest("input, select, dialog")) return;
  const tickets = /** @type {HTMLElement[]} */ ([...byId("tickets").children]);
  const place = tickets.findIndex((ticket) => ticket.contains(target));
  /** @type {Record<string, HTMLElement | null | undefined>} */
  const goals = { j: tickets[place + 1], k: tickets[Math.max(place - 1, 0)], "/": byId("filters").querySelector("input") };
  if (goals[event.key]) event.preventDefault();
  goals[event.key]?.focus();
});

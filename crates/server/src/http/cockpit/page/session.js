// The page of one session: what matters most, then its turns, and then one diff.

import { current, setFields } from "./address.js";
import { Refusal, ask, attempt, button } from "./api.js";
import { askForChanges, changesOf } from "./changes.js";
import { badge, byId, counted, factsLine, folded, localTime, make, toneOf } from "./dom.js";
import { outputOf, rowOf } from "./rows.js";
import { timesOf, titleOf, totalsOf } from "./sessions.js";

/**
 * @typedef {{command: string, ending: string, output: string | null, times: number, passed_later: boolean}} Failure
 * @typedef {{number: number, prompt: string | null, time: string, rows: import("./rows.js").Row[]}} Turn
 * @typedef {{root: string, name: string}} Project
 * @typedef {{session: import("./sessions.js").Session, sections: {title: string, items: string[]}[], failures: Failure[],
 *   turns: Turn[], changed_projects: Project[]}} Review
 */

const ITEMS_AT_FIRST = 8;
/** @type {Record<string, string>} */
const TONES = { "Cannot be undone": "bad", Deleted: "bad", "Files that run later": "caution", "Held or denied": "caution", Failed: "caution" };

/** The id in the address when the page was made. */
let shownId = "";
/** @type {import("./sessions.js").Summary | null} */
let shown = null;

/** Shows what stands between backticks as code. @param {string} text */
const withCode = (text) => text.split("`").map((part, place, all) => (place % 2 && all.length % 2 ? make("code", "", part) : part));

/** @param {string} title @param {HTMLElement[]} items */
function sectionOf(title, items) {
  const rest = items.slice(ITEMS_AT_FIRST);
  return make(
    "section", `panel finding ${TONES[title] ?? ""}`,
    make("h3", "", title),
    make("ul", "", ...items.slice(0, ITEMS_AT_FIRST)),
    rest.length > 0 && folded(make("summary", "faint", `${rest.length} more`), () => [make("ul", "", ...rest)]),
  );
}

/** @param {Failure} failure */
function failureOf({ command, ending, output, times, passed_later: passedLater }) {
  const facts = factsLine(times > 1 && `${times} times`, ending, passedLater && "it passed later");
  return make("li", "", make("code", "", command), facts, output && folded(make("summary", "faint", "Output"), () => [outputOf(output)], !passedLater));
}

/** @param {Review} review @param {string} show @param {string} label */
function undoButtons({ changed_projects: projects }, show, label) {
  const labelFor = (/** @type {Project} */ project) => (projects.length > 1 ? `${label} in ${project.name}` : label);
  return projects.map((project) => button(labelFor(project), "", () => setFields({ show, project: project.root })));
}

/** @param {Review} review @param {Turn} turn @param {boolean} isOpen */
function turnOf(review, turn, isOpen) {
  /** @type {Map<string, number>} */
  const words = new Map();
  for (const { word } of turn.rows) words.set(word, (words.get(word) ?? 0) + 1);
  const recorded = turn.rows.flatMap((row) => [row.is_undone, row.is_job_undone]).filter((state) => state !== null);
  const hasChanges = recorded.includes(false);
  const counts = make("span", "meta", ...[...words].map(([word, count]) => badge(`${count} ${word}`, toneOf(word))));
  if (recorded.length > 0 && !hasChanges) counts.append(badge("undone"));
  const title = turn.prompt === null ? "What it did" : `${turn.number}. ${turn.prompt}`;
  const summary = make("summary", "", make("span", "prompt", title), factsLine(localTime(turn.time)), counts);
  const details = folded(summary, () => [make("ol", "rows", ...turn.rows.map((row) => rowOf(row, true)))], isOpen);
  details.dataset.turn = String(turn.number);
  const undo = hasChanges && review.turns.length > 1 ? undoButtons(review, `turn:${turn.number}:${review.session.summary.id}`, "Undo turn") : [];
  return make("li", "panel turn", details, make("div", "actions", ...undo));
}

/** @param {Review} review @param {Project} project */
async function diffOf(review, project) {
  const target = { show: `session:${review.session.summary.id}`, project: project.root, file: "" };
  const page = await askForChanges(target);
  const title = make("h2", "", `Diff of ${project.name} `, make("small", "faint", counted(page.count, "file")));
  return make("section", "", title, ...changesOf(target, page));
}

async function render() {
  const { id } = current();
  /** @type {Review} */
  const review = await ask(`/operator/sessions/${encodeURIComponent(id)}`);
  const diffs = await Promise.all(review.changed_projects.map((project) => diffOf(review, project)));
  if (current().id !== id) return;
  const { session } = review;
  const opened = new Set([...byId("review").querySelectorAll("[data-turn][open]")].map((it) => it.getAttribute("data-turn")));
  const findings = review.sections.map(({ title, items }) => sectionOf(title, items.map((item) => make("li", "", ...withCode(item)))));
  if (review.failures.length > 0) findings.push(sectionOf("Failed", review.failures.map(failureOf)));
  const title = Object.assign(make("h2", "title", titleOf(session)), { tabIndex: -1 });
  const undo = undoButtons(review, `session:${session.summary.id}`, "Undo session");
  byId("review").replaceChildren(
    make("div", "heading", make("div", "", title, timesOf(session), totalsOf(session)), make("div", "actions", ...undo)),
    make("div", "findings", ...findings),
    make("h2", "", "Turns"),
    make("ol", "turns", ...review.turns.map((turn) => turnOf(review, turn, opened.has(String(turn.number))))),
    ...(diffs.length > 0 ? diffs : [make("p", "panel faint", "It has no changes left to show or to undo.")]),
  );
  if (document.activeElement === document.body || document.activeElement === byId("newer")) title.focus({ preventScroll: true });
  [shownId, shown] = [id, session.summary];
  byId("newer").hidden = true;
}

/** A page that is being read does not change by itself. It offers what is new instead. */
export async function showSession() {
  if (current().id !== shownId || !shown) {
    [shownId, shown] = ["", null];
    byId("review").replaceChildren();
    return render().catch((error) => {
      if (!(error instanceof Refusal) || error.status === 401) throw error;
      byId("review").replaceChildren(make("p", "panel", error.message));
    });
  }
  const known = shown;
  /** @type {{sessions: import("./sessions.js").Session[]}} */
  const { sessions } = await ask("/operator/sessions");
  if (known === shown) byId("newer").hidden = !sessions.some(({ summary }) => summary.id === known.id && summary.position > known.position);
}

/** Makes the page afresh when it is next shown. */
export const forgetSession = () => (shown = null);

byId("newer").addEventListener("click", () => attempt(render));
addEventListener("aforge-undone", () => shown && attempt(render));

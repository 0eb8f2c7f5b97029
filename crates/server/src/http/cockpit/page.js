// The cockpit. All that comes from the server is put on the page as text, and the page's policy forbids any other way.

/**
 * @typedef {[label: string, text: string]} Labelled
 * @typedef {{id: string, verdict: string, command: string[], why: string[], facts: Labelled[], preview: string,
 *   details: Labelled[], expires: string}} Card
 * @typedef {{id: string, time: string, event: string, text: string, actor: string, session: string, verdict: string,
 *   changes: string}} Line
 * @typedef {{line: Line, ending: Line | null, job: Line | null, is_agents_edit: boolean, project: string | null}} Row
 * @typedef {{status: string, tools: number, latency_ms: number | null, error: string | null}} Organ
 */

const POLL_MS = 1000;
const PROBE_MS = 15000;
/** A button that has just moved or changed its meaning takes no click, since that was meant for what it was before. */
const ARMING_MS = 600;
const TIMEOUT_MS = 5000;
const UNREACHABLE = "aforge cannot be reached.";
const SETTLED_MS = 4000;
/** @type {Record<string, string>} */
const TONES = {
  SEAL: "good", PROVISIONAL: "good", PARTIAL: "good", SABAR: "caution", HOLD: "caution", HOLD_888: "caution", VOID: "bad",
  ran: "good", approved: "good", leased: "good", held: "caution", denied: "bad", halted: "bad",
  GREEN: "good", YELLOW: "caution", RED: "bad", up: "good", down: "bad",
};
const VERDICTS = ["SEAL", "PROVISIONAL", "PARTIAL", "SABAR", "HOLD", "HOLD_888", "VOID"];
/** @type {[string, number][]} */
const DURATIONS = [["under 10 ms", 10], ["under 100 ms", 100], ["under 1 s", 1000], ["under 10 s", 10000], ["longer", Infinity]];

let stamp = "";
let isHalted = false;
let filters = new URLSearchParams();
let older = "";
let movedAt = 0;
let haltChangedAt = -ARMING_MS;
/** @type {Map<string, {article: HTMLElement, facts: string}>} */
const shown = new Map();

class Refusal extends Error {
  status = 0;
}

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} tag @param {string} className @param {(Node | string)[]} children */
function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/** @param {string} word */
const badge = (word) => make("span", `badge ${TONES[word] ?? ""}`, word);

/** @param {HTMLElement} element @param {string} text @param {string} tone */
const setBadge = (element, text, tone) => Object.assign(element, { textContent: text, className: `badge ${tone}` });

/** @param {string} label @param {string} className @param {() => Promise<unknown>} act */
function button(label, className, act) {
  const element = make("button", className, label);
  element.addEventListener("click", () => attempt(act));
  return element;
}

/** @param {string} path @param {object | string} [body] @returns {Promise<any>} */
async function ask(path, body) {
  const token = sessionStorage.getItem("token");
  const headers = new Headers(token ? { authorization: `Bearer ${token}` } : {});
  const post = { method: "POST", body: typeof body === "string" ? body : JSON.stringify(body) };
  // Only the poll has a time limit, since an undo may take long.
  const signal = path.startsWith("/operator/overview") ? AbortSignal.timeout(TIMEOUT_MS) : null;
  const response = await fetch(path, { headers, signal, ...(body === undefined ? {} : post) });
  const reply = await response.json();
  if (!response.ok) throw Object.assign(new Refusal(reply.error.message), { status: response.status });
  return reply;
}

/** @param {() => Promise<unknown>} work */
async function attempt(work) {
  try {
    await work();
    byId("problem").textContent = "";
  } catch (error) {
    if (error instanceof Refusal && error.status === 401) setToken("");
    byId("problem").textContent = error instanceof Refusal ? error.message : UNREACHABLE;
  }
}

/** @param {string} token */
function setToken(token) {
  sessionStorage.setItem("token", token);
  stamp = "";
  byId("sign-in").hidden = token !== "";
  byId("cockpit").hidden = byId("halt").hidden = byId("sign-out").hidden = true;
}

/** @param {Labelled[]} details */
function detailsOf(details) {
  /** @type {Record<string, string>} */
  const marks = { "+": "good", "-": "bad", "@": "faint" };
  /** @param {Labelled} detail */
  const toneOf = ([label, text]) => (label === "diff" ? (marks[text[0]] ?? "") : label === "commit" ? "bad" : label);
  const block = make("pre", "details", ...details.map((detail) => make("span", toneOf(detail), detail[1])));
  return Object.assign(block, { tabIndex: 0, hidden: details.length === 0 });
}

/** @param {Card} card */
function factsOf(card) {
  const facts = [...card.why.slice(1).map((reason) => ["also", reason]), ...card.facts, ["preview", card.preview]];
  return make("dl", "", ...facts.flatMap(([label, text]) => [make("dt", "", label), make("dd", "", text)]));
}

/** @param {Card} card */
function ticketOf(card) {
  const note = Object.assign(make("span", "note"), { role: "status" });
  /** @param {string} decision */
  const answer = async (decision) => {
    if (performance.now() - movedAt < ARMING_MS) {
      note.textContent = "The list has just moved. Check that this is the ticket you mean, and press again.";
      return;
    }
    try {
      note.textContent = (await ask(`/approval/${card.id}/resolve`, { decision })).message;
    } catch (error) {
      if (!(error instanceof Refusal) || error.status === 401) throw error;
      note.textContent = error.message;
    }
    await refresh();
  };
  const until = `${card.id}, until ${new Date(card.expires).toLocaleTimeString()}`;
  const article = make(
    "article", "panel ticket",
    make("div", "meta", badge(card.verdict), make("span", "faint", until)),
    make("h3", "", card.why[0] ?? ""),
    make("pre", "command", ...card.command.map((line) => make("span", "", line))),
    factsOf(card),
    detailsOf(card.details),
    make("div", "actions", button("Deny", "danger", () => answer("REJECT")), button("Approve", "primary", () => answer("APPROVE")), note),
  );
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
function showTickets(cards, waiting) {
  for (const [id, { article }] of shown) {
    if (cards.every((card) => card.id !== id) && shown.delete(id)) settle(article);
  }
  for (const card of cards) {
    const [known, facts] = [shown.get(card.id), JSON.stringify(card.facts)];
    if (known && known.facts !== facts) known.article.querySelector("dl")?.replaceWith(factsOf(card));
    if (known?.facts !== facts) movedAt = performance.now();
    shown.set(card.id, { article: known?.article ?? byId("tickets").appendChild(ticketOf(card)), facts });
  }
  byId("quiet").hidden = byId("tickets").childElementCount > 0;
  setBadge(byId("waiting"), waiting ? String(waiting) : "", "caution");
  document.title = waiting ? `(${waiting}) aforge` : "aforge";
}

/** @param {Row} row */
function rowOf({ line, ending, job, is_agents_edit: isAgentsEdit, project }) {
  const time = new Date(line.time).toLocaleString();
  const facts = [time, project, line.actor, line.session, line.verdict, ending?.text, job && `its job: ${job.text}`, line.id];
  const what = make("div", "", make("code", "", line.text), make("small", "faint", facts.filter(Boolean).join(" · ")));
  const item = Object.assign(make("li", "", badge(line.event), what), { id: `row-${line.id}` });
  /** @param {string} label @param {string} id */
  const addDiff = (label, id) => item.append(Object.assign(button(label, "", () => showRun(id)), { id: `diff-${id}` }));
  if (ending?.changes || isAgentsEdit) addDiff("Diff", line.id);
  if (job?.changes) addDiff("Job's diff", `${line.id}-job`);
  return item;
}

/** Shows the newest rows above those that are there already, or with `before` an older page below them. @param {string} before */
async function showTimeline(before) {
  const asked = filters;
  /** @type {{rows: Row[], older: string | null}} */
  const page = await ask(`/operator/timeline?${asked}&before=${before}`);
  if (asked !== filters || (before && before !== older)) return;
  const [list, focused, rows] = [byId("rows"), document.activeElement?.id, page.rows.map(rowOf)];
  list.querySelector(".none")?.remove();
  const known = rows.map((row) => byId(row.id)).filter(Boolean);
  // With nothing in common, there may be a gap between the two.
  if (!before && known.length === 0) list.replaceChildren();
  if (before || known.length === 0) older = page.older ?? "";
  known.forEach((row) => row.remove());
  list[before ? "append" : "prepend"](...rows);
  if (list.childElementCount === 0) list.append(make("li", "none faint", page.older ? "None among the newest." : "No receipts."));
  if (focused?.startsWith("diff-")) byId(focused)?.focus({ preventScroll: true });
  byId("older").hidden = !older;
}

/** @param {string[]} effects */
const lastingIn = (effects) => (effects.length ? `Undo cannot take this back: ${effects.join("; ")}.` : "");

/** @param {string} id */
async function showRun(id) {
  const run = await ask(`/operator/runs/${id}`);
  const [note, undo] = [byId("run-note"), /** @type {HTMLButtonElement} */ (byId("undo"))];
  /** What the person was warned that an undo would overwrite. @type {string | null} */
  let seen = null;
  let warnedAt = -ARMING_MS;
  byId("run-command").textContent = run.command;
  byId("run-diff").replaceChildren(detailsOf(run.details));
  const unshown = run.unshown && `Paths in .git, or past the limit, that are not shown: ${run.unshown}.`;
  note.textContent = [lastingIn(run.lasting_effects), unshown, run.shared && "Other runs overlapped this one."].filter(Boolean).join(" ");

  /** @param {Refusal} conflict */
  const warn = async (conflict) => {
    const now = await ask(`/operator/runs/${id}/undo`, { dry_run: true });
    note.textContent = seen ? `${conflict.message}: ${now.left.join("; ")}` : conflict.message;
    [seen, warnedAt] = [now.seen, performance.now()];
    undo.textContent = "Overwrite those edits, and undo";
  };
  /** @param {MouseEvent} click */
  const onclick = async (click) => {
    if (seen && (click.detail > 1 || performance.now() - warnedAt < ARMING_MS)) return;
    undo.disabled = true;
    try {
      const undone = await ask(`/operator/runs/${id}/undo`, { force: seen !== null, seen });
      note.textContent = `Undone: ${undone.changes || "it was already so"}. ${lastingIn(undone.lasting_effects)}`;
    } catch (error) {
      note.textContent = error instanceof Refusal ? error.message : UNREACHABLE;
      if (error instanceof Refusal && error.status === 409) await attempt(() => warn(error));
      undo.disabled = false;
    }
    byId("close").focus();
  };
  Object.assign(undo, { disabled: false, textContent: "Undo", onclick });
  /** @type {HTMLDialogElement} */ (byId("run")).showModal();
}

/** @param {string} id @param {[string, number][]} bars */
function chart(id, bars) {
  const most = Math.max(1, ...bars.map(([, count]) => count));
  const cells = bars.flatMap(([label, count]) => {
    const bar = make("div", `bar ${TONES[label] ?? ""}`);
    bar.style.setProperty("--share", `${(100 * count) / most}%`);
    return [make("span", "", label), bar, make("span", "", String(count))];
  });
  byId(id).replaceChildren(...cells);
}

/** @param {string} what @param {number[]} times */
function medianOf(what, times) {
  const middle = times.toSorted((a, b) => a - b)[times.length >> 1];
  return times.length ? `The median ${what} took ${middle < 1000 ? `${middle} ms` : `${(middle / 1000).toFixed(1)} s`}. ` : "";
}

async function showCharts() {
  /** @type {{receipts: number, verdicts: Record<string, number>, run_ms: number[], answer_ms: number[]}} */
  const { receipts, verdicts, run_ms: runs, answer_ms: answers } = await ask("/operator/charts");
  byId("charted").textContent = `in the newest ${receipts} receipts`;
  chart("verdicts", VERDICTS.map((verdict) => [verdict, verdicts[verdict] ?? 0]));
  const places = runs.map((time) => DURATIONS.findIndex(([, limit]) => time < limit));
  chart("latency", DURATIONS.map(([label], place) => [label, places.filter((each) => each === place).length]));
  byId("medians").textContent = medianOf("run", runs) + medianOf("answer", answers);
}

async function showFederation() {
  /** @type {{verdict: string, organs: Record<string, Organ>}} */
  const { verdict, organs } = await ask("/api/federation-probe");
  const items = Object.entries(organs).map(([name, organ]) => {
    const state = organ.error ?? `${organ.tools} tools, ${organ.latency_ms?.toFixed(1)} ms`;
    return make("li", "", badge(organ.status), ` ${name} `, make("span", "faint", state));
  });
  setBadge(byId("federation"), items.length ? verdict : "", TONES[verdict]);
  byId("organs").replaceChildren(...(items.length ? items : [make("li", "faint", "No servers are configured.")]));
}

let refreshing = Promise.resolve();

/** One at a time, so that an older answer never replaces a newer one. */
function refresh() {
  refreshing = refreshing.catch(() => {}).then(async () => {
    const now = await ask(`/operator/overview?${new URLSearchParams({ stamp })}`);
    setBadge(byId("state"), (now.halted ?? isHalted) ? "halted" : "running", (now.halted ?? isHalted) ? "bad" : "good");
    if (byId("problem").textContent === UNREACHABLE) byId("problem").textContent = "";
    if (now.stamp === stamp) return;
    if (now.halted !== isHalted) haltChangedAt = performance.now();
    if (!stamp) showFederation().catch(() => {});
    [stamp, isHalted] = [now.stamp, now.halted];
    byId("you").textContent = now.you;
    Object.assign(byId("halt"), { hidden: false, textContent: isHalted ? "Resume" : "Halt everything" });
    byId("cockpit").hidden = byId("sign-out").hidden = false;
    showTickets(now.tickets, now.waiting);
    await Promise.all([showCharts(), showTimeline("")]);
  });
  return refreshing;
}

async function watch() {
  if (sessionStorage.getItem("token")) {
    await refresh().catch((error) => {
      setBadge(byId("state"), "not connected", "bad");
      const isShutOut = error instanceof Refusal && [401, 403].includes(error.status);
      if (isShutOut) {
        setToken("");
        byId("problem").textContent = error.message;
      }
    });
  }
  setTimeout(watch, POLL_MS);
}

/** The code leaves the address before it is used, so that the history does not keep it. */
async function signIn() {
  const code = location.hash.slice(1);
  history.replaceState(null, "", location.pathname);
  const known = sessionStorage.getItem("token") ?? "";
  setToken(code ? "" : known);
  if (code) await attempt(async () => setToken((await ask("/cockpit/session", code)).token));
  // A link that has been used signs nobody out.
  if (code && !sessionStorage.getItem("token")) setToken(known);
}

/**
 * Turns a date or a time of day, which the person means in the browser's zone, into a moment. Others, such as 2h, stay.
 * @param {string} typed @param {boolean} isEnd
 */
function inOwnZone(typed, isEnd) {
  const text = typed.trim().toLowerCase();
  const daysAgo = ["today", "yesterday"].indexOf(text);
  const isDay = daysAgo >= 0 || /^\d{4}-\d\d-\d\d$/.test(text);
  if (!isDay && !/^\d{4}-\d\d-\d\d[ t]\d\d:\d\d(:\d\d)?$/.test(text)) return typed;
  const time = daysAgo >= 0 ? new Date() : new Date(isDay ? `${text}T00:00` : text.replace(/[ t]/, "T"));
  if (daysAgo > 0) time.setDate(time.getDate() - daysAgo);
  if (isDay && isEnd) time.setHours(23, 59, 59, 999);
  if (isDay && !isEnd) time.setHours(0, 0, 0, 0);
  return Number.isNaN(time.getTime()) ? typed : time.toISOString();
}

/** @param {MouseEvent} click */
async function haltOrResume(click) {
  if (isHalted && (click.detail > 1 || performance.now() - haltChangedAt < ARMING_MS)) return;
  await ask(isHalted ? "/operator/resume" : "/operator/halt", {});
  await refresh();
}

/** @param {string} id @param {(fields: URLSearchParams) => Promise<unknown>} act */
function onSubmit(id, act) {
  const form = /** @type {HTMLFormElement} */ (byId(id));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    attempt(() => act(new URLSearchParams([...new FormData(form)].map(([name, value]) => [name, String(value)]))));
  });
}

onSubmit("sign-in", (fields) => {
  const key = fields.get("key")?.trim() ?? "";
  /** @type {HTMLFormElement} */ (byId("sign-in")).reset();
  if (!/^[ -~]+$/.test(key)) throw new Refusal("That is not a key: it has characters that no key has.");
  setToken(key);
  return refresh();
});
onSubmit("filters", (fields) => {
  fields.set("since", inOwnZone(fields.get("since") ?? "", false));
  fields.set("until", inOwnZone(fields.get("until") ?? "", true));
  filters = fields;
  byId("rows").replaceChildren();
  return showTimeline("");
});
byId("older").addEventListener("click", () => attempt(() => showTimeline(older)));
byId("close").addEventListener("click", () => /** @type {HTMLDialogElement} */ (byId("run")).close());
byId("halt").addEventListener("click", (click) => attempt(() => haltOrResume(click)));
byId("sign-out").addEventListener("click", () => setToken(""));
addEventListener("hashchange", signIn);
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
setInterval(() => stamp && showFederation().catch(() => {}), PROBE_MS);
await signIn();
await watch();

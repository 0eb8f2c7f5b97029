// The cockpit's frame: it follows the server's state, and shows the view that the address names.

import { current } from "./address.js";
import { Refusal, UNREACHABLE, ask, attempt, messageOf, setToken, token } from "./api.js";
import { ARMING_MS, byId, setBadge } from "./dom.js";
import { showFederation } from "./federation.js";
import { showPermissions } from "./permissions.js";
import { forgetSession, showSession } from "./session.js";
import { showSessions } from "./sessions.js";
import { signInByLink } from "./sign-in.js";
import { showTickets } from "./tickets.js";
import { showTimeline } from "./timeline.js";
import { showUndo } from "./undo.js";

const POLL_MS = 1000;
const PROBE_MS = 15000;
const TIMEOUT_MS = 5000;

/** What the server called its state when the queue was last shown, and when the view was. */
let [stamp, viewStamp] = ["", ""];
let isHalted = false;
let haltChangedAt = -ARMING_MS;
let refreshing = Promise.resolve();
let isUpdatingView = false;

async function showView() {
  const { view, id } = current();
  const name = view === "sessions" && id ? "session" : ["sessions", "permissions"].includes(view) ? view : "activity";
  const before = byId("cockpit").dataset.view;
  byId("cockpit").dataset.view = name;
  for (const link of byId("views").querySelectorAll("a")) link.ariaCurrent = link.hash === `#/${view}` ? "page" : null;
  if (name !== "session") forgetSession();
  if (name === "session") await showSession();
  if (name === "permissions") await showPermissions();
  if (name === "sessions") await showSessions();
  if (name === "activity") await Promise.all([showSessions(), showTimeline()]);
  // Open tickets stay above every view, and would hide the one that was just asked for.
  if (before && before !== name) byId(name === "activity" ? "queue" : name).scrollIntoView();
}

/** The queue does not wait for this, since a large ledger's first search takes a while. */
async function updateView() {
  if (isUpdatingView || viewStamp === stamp || (document.hidden && viewStamp)) return;
  const [wanted, isFirst] = [stamp, !viewStamp];
  isUpdatingView = true;
  try {
    await showView();
    viewStamp = wanted;
    if (isFirst) await Promise.all([showUndo(), showFederation()]);
  } catch (error) {
    if (error instanceof Refusal && error.status !== 429) viewStamp = wanted;
    byId("problem").textContent = messageOf(error);
  } finally {
    isUpdatingView = false;
  }
}

/** One at a time, so that an older answer never replaces a newer one. */
function refresh(waits = false) {
  refreshing = refreshing.catch(() => {}).then(async () => {
    const query = new URLSearchParams({ stamp, ...(waits && { wait: "1" }) });
    const now = await ask(`/operator/overview?${query}`, undefined, AbortSignal.timeout(TIMEOUT_MS));
    if (byId("problem").textContent === UNREACHABLE) byId("problem").textContent = "";
    if (now.stamp !== stamp) {
      if (now.halted !== isHalted) haltChangedAt = performance.now();
      [stamp, isHalted] = [now.stamp, now.halted];
      byId("you").textContent = now.you;
      byId("halt").textContent = isHalted ? "Resume" : "Halt everything";
      showSignedIn(true);
      showTickets(now.tickets, now.waiting);
    }
    setBadge(byId("state"), isHalted ? "halted" : "running", isHalted ? "bad" : "good");
    void updateView();
  });
  return refreshing;
}

/** @param {boolean} isSignedIn */
function showSignedIn(isSignedIn) {
  for (const id of ["cockpit", "views", "halt", "sign-out"]) byId(id).hidden = !isSignedIn;
  byId("sign-in").hidden = token() !== "";
}

/** A browser slows the timers of a hidden page to one a minute, so then the server does the waiting. */
async function watch() {
  for (;;) {
    const waits = document.hidden && token() !== "";
    try {
      if (token()) await refresh(waits);
      if (waits) continue;
    } catch (error) {
      setBadge(byId("state"), "not connected", "bad");
      if (error instanceof Refusal && [401, 403].includes(error.status)) {
        setToken("");
        byId("problem").textContent = error.message;
      }
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

/** @param {MouseEvent} click */
async function haltOrResume(click) {
  if (isHalted && (click.detail > 1 || performance.now() - haltChangedAt < ARMING_MS)) return;
  await ask(isHalted ? "/operator/resume" : "/operator/halt", {});
  await refresh();
}

byId("halt").addEventListener("click", (click) => attempt(() => haltOrResume(click)));
addEventListener("aforge-token", () => {
  [stamp, viewStamp] = ["", ""];
  showSignedIn(false);
});
addEventListener("aforge-changed", () => attempt(refresh));
addEventListener("hashchange", async () => {
  await signInByLink();
  if (!stamp) return;
  await Promise.all([showView(), showUndo()]).catch((error) => (byId("problem").textContent = messageOf(error)));
});
setInterval(() => stamp && !document.hidden && showFederation().catch(() => {}), PROBE_MS);
showSignedIn(false);
await signInByLink();
await watch();

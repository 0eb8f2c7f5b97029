// The dialog that shows what a run, a turn, a session or one file's change would take back, and does that.

import { current, setFields } from "./address.js";
import { Refusal, ask, attempt, messageOf } from "./api.js";
import { askForChanges, changesOf, partOf, routeOf } from "./changes.js";
import { ARMING_MS, byId } from "./dom.js";

const dialog = /** @type {HTMLDialogElement} */ (byId("run"));
const undo = /** @type {HTMLButtonElement} */ (byId("undo"));
const note = byId("run-note");

/** @type {import("./changes.js").Target | null} */
let shown = null;
/** What the person was warned that an undo would overwrite. @type {string | null} */
let seen = null;
let armedAt = 0;

/** @param {string[]} effects */
const lastingIn = (effects) => (effects.length ? `Undo cannot take this back: ${effects.join("; ")}.` : "");

/** @param {string} label @param {boolean} isOffered */
function offer(label, isOffered) {
  Object.assign(undo, { textContent: label, hidden: !isOffered, disabled: false });
  armedAt = performance.now();
}

/** Opens or closes the dialog, as the address says. */
export async function showUndo() {
  const { fields } = current();
  const target = { show: fields.get("show") ?? "", project: fields.get("project") ?? "", file: fields.get("file") ?? "" };
  if (JSON.stringify(target) === JSON.stringify(shown)) return;
  shown = target.show ? target : null;
  if (!shown) return dialog.close();
  undo.hidden = true;
  const page = await askForChanges(target).catch((error) => {
    leave();
    throw error;
  });
  if (shown !== target) return;
  seen = null;
  byId("run-title").textContent = target.file ? "What this changed in one file" : "What this changed";
  byId("run-command").textContent = page.command;
  byId("run-diff").replaceChildren(...changesOf(target, page));
  const overlap = page.shared && "Other runs overlapped this one.";
  note.textContent = [page.is_undone && "It has been undone.", lastingIn(page.lasting_effects), overlap].filter(Boolean).join(" ");
  offer(page.lasting_effects.length ? "Undo only the local changes" : "Undo", !page.is_undone);
  if (!dialog.open) dialog.showModal();
  byId("close").focus({ preventScroll: true });
}

/** @param {import("./changes.js").Target} target @param {Refusal} conflict */
async function warn(target, conflict) {
  const now = await ask(`${routeOf(target)}/undo`, { ...partOf(target), dry_run: true });
  if (shown !== target) return;
  note.textContent = seen ? `${conflict.message}: ${now.left.join("; ")}` : conflict.message;
  seen = now.can_force ? now.seen : null;
  offer(now.can_force ? "Overwrite those edits, and undo" : "Try again", true);
}

/** @param {MouseEvent} click */
async function takeBack(click) {
  const target = shown;
  if (!target || click.detail > 1 || (seen && performance.now() - armedAt < ARMING_MS)) return;
  undo.disabled = true;
  byId("close").focus({ preventScroll: true });
  try {
    const undone = await ask(`${routeOf(target)}/undo`, { ...partOf(target), force: seen !== null, seen });
    const left = undone.left.length > 0 && `Not undone: ${undone.left.join("; ")}.`;
    const start = `${undone.lasting_effects.length ? "Undone on this machine" : "Undone"}: ${undone.changes || "it was already so"}.`;
    if (shown === target) note.textContent = [start, left, lastingIn(undone.lasting_effects)].filter(Boolean).join(" ");
  } catch (error) {
    if (shown === target) note.textContent = messageOf(error);
    if (error instanceof Refusal && error.status === 409) await attempt(() => warn(target, error));
    undo.disabled = false;
  }
  dispatchEvent(new CustomEvent("aforge-undone", { detail: undo.disabled && !target.file ? target.show : "" }));
}

function leave() {
  shown = null;
  setFields({ show: "", project: "", file: "" });
}

undo.addEventListener("click", takeBack);
byId("close").addEventListener("click", () => dialog.close());
dialog.addEventListener("close", () => dialog.open || leave());

// Builds the page's elements. All that comes from the server is put there as text, and the page's policy forbids any other way.

/** A button that has just moved or changed its meaning takes no click, since that was meant for what it was before. */
export const ARMING_MS = 600;

/** @type {Record<string, string>} */
const TONES = {
  changed: "good", approved: "good", leased: "good", create: "good", GREEN: "good", up: "good",
  held: "caution", failed: "caution", SABAR: "caution", HOLD: "caution", HOLD_888: "caution", YELLOW: "caution",
  deleted: "bad", delete: "bad", denied: "bad", halted: "bad", RED: "bad", down: "bad",
  pushed: "outward", sent: "outward",
};

/** @param {string} word */
export const toneOf = (word) => TONES[word] ?? "";

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} tag @param {string} className @param {(Node | string | null | undefined | false)[]} children */
export function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  for (const child of children) if (child) element.append(child);
  return element;
}

/** @param {string} word */
export const badge = (word, tone = toneOf(word)) => make("span", `badge ${tone}`, word);

/** @param {HTMLElement} element @param {string} text @param {string} tone */
export const setBadge = (element, text, tone) => Object.assign(element, { textContent: text, className: `badge ${tone}` });

/** @param {number} count @param {string} noun */
export const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

/** @param {(string | null | undefined | false)[]} facts */
export const factsLine = (...facts) => make("small", "faint", facts.filter(Boolean).join(" · "));

/** @param {string} time */
export const localTime = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

/** Makes a part that is folded, and is filled only when it is first opened. @param {HTMLElement} summary @param {() => Node[]} fill */
export function folded(summary, fill, isOpen = false) {
  const details = /** @type {HTMLDetailsElement} */ (make("details", "", summary));
  const fillOnce = () => details.open && details.childElementCount === 1 && details.append(...fill());
  details.addEventListener("toggle", fillOnce);
  details.open = isOpen;
  fillOnce();
  return details;
}

/**
 * Makes a list hold just these items, in this order. An element whose item has not changed stays, and so keeps the focus.
 * @template T
 * @param {HTMLElement} list @param {T[]} items @param {(item: T) => string} keyOf @param {(item: T) => HTMLElement} render
 */
export function showItems(list, items, keyOf, render) {
  const known = new Map([.../** @type {HTMLCollectionOf<HTMLElement>} */ (list.children)].map((it) => [it.dataset.key, it]));
  const focusedKey = [...known].find(([, element]) => element.contains(document.activeElement))?.[0];
  const wanted = items.map((item) => {
    const [key, state] = [keyOf(item), JSON.stringify(item)];
    const old = known.get(key);
    if (old && states.get(old) === state) return old;
    const element = render(item);
    element.dataset.key = key;
    states.set(element, state);
    return element;
  });
  const kept = new Set(wanted);
  for (const element of known.values()) if (!kept.has(element)) element.remove();
  for (const [place, element] of wanted.entries()) {
    if (list.children[place] !== element) list.insertBefore(element, list.children[place] ?? null);
  }
  const focused = wanted.find((element) => focusedKey !== undefined && element.dataset.key === focusedKey);
  if (focused && !focused.contains(document.activeElement)) {
    /** @type {HTMLElement | null} */ (focused.querySelector("button, a"))?.focus({ preventScroll: true });
  }
}

/** What each element of a list was made from. @type {WeakMap<HTMLElement, string>} */
const states = new WeakMap();

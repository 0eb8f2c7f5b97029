// Shows the diff of a run, a turn or a session. However large that is, all of it can be reached, a part at a time.

import { setFields } from "./address.js";
import { ask, button } from "./api.js";
import { badge, counted, folded, make } from "./dom.js";

/**
 * @typedef {{show: string, project: string, file: string}} Target Names a run, a turn or a session, and perhaps one file of it.
 * @typedef {{path: string, word: string, detail: string, diff: string | null, unshown: string | null}} ChangedFile
 * @typedef {{key: string, file: ChangedFile}} Entry
 * @typedef {{command: string, files: Entry[], count: number, next: string | null, in_git: number, shared: boolean,
 *   databases: {name: string, word: string, tables: string[]}[], is_undone: boolean | null, lasting_effects: string[]}} Page
 */

const LINES_AT_ONCE = 2000;
/** A file starts folded if its diff is longer than this, or if this many files come before it. */
const [MAX_OPEN_LINES, MAX_OPEN_FILES] = [300, 40];
/** @type {Record<string, string>} */
const MARKS = { "+": "good", "-": "bad", "@": "faint" };
/** @type {Record<string, string>} */
const UNSHOWN = {
  secret: "It holds secrets, so it is not shown.",
  binary: "It is binary.",
  unsaved: "Its contents were not saved.",
  large: "It is over 32 MiB, so it is not shown.",
};

/** @param {Target} target */
export const routeOf = (target) => `/operator/runs/${encodeURIComponent(target.show)}`;

/** @param {Target} target */
export const partOf = ({ project, file }) => ({ ...(project && { project }), ...(file && { file }) });

/** @param {Target} target @returns {Promise<Page>} */
export const askForChanges = (target, from = "0") => ask(`${routeOf(target)}?${new URLSearchParams({ ...partOf(target), from })}`);

/** Makes a button that gives way to what it fetches, and hands the focus on. @param {string} label @param {() => Promise<HTMLElement[]> | HTMLElement[]} fetch */
function more(label, fetch) {
  const element = button(label, "more", async () => {
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    try {
      const parts = await fetch();
      element.replaceWith(...parts);
      /** @type {HTMLElement | undefined} */ (parts[0]?.querySelector("summary") ?? parts[0])?.focus({ preventScroll: true });
    } finally {
      element.ariaBusy = null;
    }
  });
  return element;
}

/** @param {string[]} lines @returns {HTMLElement[]} */
function blocksOf(lines) {
  const spans = lines.slice(0, LINES_AT_ONCE).map((line) => make("span", MARKS[line[0]] ?? "", line));
  const block = Object.assign(make("pre", "diff", ...spans), { tabIndex: -1 });
  const rest = lines.slice(LINES_AT_ONCE);
  return rest.length ? [block, more(`Show more of the ${counted(rest.length, "line")} left`, () => blocksOf(rest))] : [block];
}

/** @param {ChangedFile} file */
const linesOf = (file) => file.diff?.split("\n").slice(0, -1) ?? [];

/** @param {ChangedFile} file */
const contentsOf = (file) => (file.diff ? blocksOf(linesOf(file)) : [make("p", "faint", UNSHOWN[file.unshown ?? ""] ?? file.detail)]);

/** @param {Target} target @param {Entry} entry @param {boolean} mayOpen */
function fileOf(target, { key, file }, mayOpen) {
  const lines = linesOf(file);
  const [added, removed] = ["+", "-"].map((mark) => lines.filter((line) => line[0] === mark).length);
  const summary = make(
    "summary", "",
    badge(file.word),
    make("code", "", file.path),
    file.word === "change" && file.detail !== "changed" && make("small", "faint", file.detail),
    added > 0 && make("small", "count good", `+${added}`),
    removed > 0 && make("small", "count bad", `−${removed}`),
  );
  const ofFile = { ...target, file: key };
  const fetchLarge = async () => contentsOf((await askForChanges(ofFile)).files[0].file);
  const fill = () => (file.unshown === "large" && !target.file ? [more("Show this large diff", fetchLarge)] : contentsOf(file));
  const isOpen = mayOpen && lines.length <= MAX_OPEN_LINES;
  const undo = Object.assign(button("Undo file", "small", () => setFields(ofFile)), { ariaLabel: `Undo ${file.path}` });
  return make("div", "file", folded(summary, fill, isOpen), !target.file && undo);
}

/** @param {Target} target @param {Page} page @returns {HTMLElement[]} */
export function changesOf(target, page, first = 0) {
  const databases = page.databases.map(({ name, word, tables }) => {
    const summary = make("summary", "", badge(word), make("code", "", `the database ${name}`));
    return make("div", "file", folded(summary, () => blocksOf(tables.map((table) => ` ${table}`)), true));
  });
  /** @param {Entry} entry @param {number} place */
  const mayOpen = (entry, place) => first + place < MAX_OPEN_FILES && (entry.file.word !== "delete" || page.count <= 3);
  const parts = [...databases, ...page.files.map((entry, place) => fileOf(target, entry, mayOpen(entry, place)))];
  const next = page.next;
  if (next) {
    const fetchNext = async () => changesOf(target, await askForChanges(target, next), Number(next));
    return [...parts, more(`Show more of the ${counted(page.count - Number(next), "file")} left`, fetchNext)];
  }
  return page.in_git ? [...parts, make("p", "faint", `It also changed ${counted(page.in_git, "path")} in .git.`)] : parts;
}

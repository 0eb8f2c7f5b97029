// Counts of the rows that the timeline's filter admits, and of how long their runs took.

import { ask } from "./api.js";
import { byId, counted, make, toneOf } from "./dom.js";

/** @type {[string, number][]} */
const DURATIONS = [["under 10 ms", 10], ["under 100 ms", 100], ["under 1 s", 1000], ["under 10 s", 10000], ["longer", Infinity]];

/** @type {URLSearchParams} */
let latest;

/** @param {string} id @param {[string, number][]} bars */
function chart(id, bars) {
  const most = Math.max(1, ...bars.map(([, count]) => count));
  const cells = bars.flatMap(([label, count]) => {
    const bar = make("div", `bar ${toneOf(label)}`);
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

/** @param {URLSearchParams} query */
export async function showCharts(query) {
  latest = query;
  /** @type {{rows: number, is_all: boolean, words: Record<string, number>, run_ms: number[], answer_ms: number[]}} */
  const { rows, is_all: isAll, words, run_ms: runs, answer_ms: answers } = await ask(`/operator/charts?${query}`);
  if (query !== latest) return;
  byId("charted").textContent = `in ${isAll ? "" : "the newest "}${counted(rows, "row")}`;
  chart("words", Object.entries(words).toSorted(([, a], [, b]) => b - a));
  const places = runs.map((time) => DURATIONS.findIndex(([, limit]) => time < limit));
  chart("latency", DURATIONS.map(([label], place) => [label, places.filter((each) => each === place).length]));
  byId("medians").textContent = medianOf("run", runs) + medianOf("answer", answers);
}

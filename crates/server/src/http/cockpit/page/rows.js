// One row of the timeline or of a turn: a run with its ending, a hold, or an answer.

import { linkTo, setFields } from "./address.js";
import { button } from "./api.js";
import { badge, factsLine, folded, localTime, make } from "./dom.js";

/**
 * @typedef {{id: string, time: string, event: string, text: string, actor: string, session: string, reason: string}} Line
 * @typedef {{word: string, line: Line, ending: Line | null, job: Line | null, project: string | null, member: string | null,
 *   is_undone: boolean | null, is_job_undone: boolean | null, output: string | null}} Row
 */

/** @param {string} text */
export const outputOf = (text) => Object.assign(make("pre", "details output", text), { tabIndex: 0 });

/** Within a session's page, a row need not say whose it is. @param {Row} row */
export function rowOf(row, isInSession = false) {
  const { line, ending, job, output } = row;
  const who = isInSession && line.session ? [] : [row.project, row.member, line.actor];
  const facts = factsLine(localTime(line.time), ...who, ending?.text, job && `its job: ${job.text}`, line.id);
  if (line.session && !isInSession) {
    facts.append(" · ", Object.assign(make("a", "", "its session"), { href: linkTo("sessions", line.session) }));
  }
  const isRefusal = ["held", "denied"].includes(line.event);
  const what = make(
    "div", "",
    make("code", "", line.text),
    isRefusal && line.reason && make("small", "", line.reason),
    facts,
    output && folded(make("summary", "faint", "Output"), () => [outputOf(output)]),
  );
  const actions = make(
    "div", "actions",
    row.is_undone && badge("undone"),
    row.is_undone !== null && button("Diff", "", () => setFields({ show: line.id })),
    row.is_job_undone !== null && button("Job's diff", "", () => setFields({ show: `${line.id}-job` })),
  );
  return make("li", row.is_undone ? "undone" : "", badge(row.word), what, actions);
}

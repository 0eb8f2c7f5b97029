// Written by `aforge install opencode`, and removed by `aforge uninstall opencode`. It runs `aforge hook opencode`.
import { execFile } from "node:child_process"

/** @typedef {{ args: object, output?: string, content?: object[], metadata?: object }} Output */
/** @typedef {(input: object, output: Output) => Promise<void>} Hook */

/** @type {(line: string, call: object) => Promise<Record<string, any>>} */
const ask = (line, call) =>
  new Promise((resolve, reject) => {
    const options = { timeout: 3600000, maxBuffer: 1 << 26 }
    const hook = execFile("/bin/sh", ["-c", line], options, (error, out) => (error ? reject(error) : resolve(out)))
    hook.stdin?.on("error", () => {}).end(JSON.stringify(call))
  }).then((out) => JSON.parse(out || "{}"))

/** @type {(context: { directory: string }) => Promise<Record<string, Hook>>} */
export const Aforge = async ({ directory }) => ({
  "tool.execute.before": async (input, output) => {
    const answer = await ask("BEFORE", { ...input, args: output.args, directory })
    if (answer.permissionDecision === "deny") throw new Error(answer.permissionDecisionReason)
    Object.assign(output.args, answer.modifiedArgs)
  },
  "tool.execute.after": async (input, output) => {
    // An MCP server's result has content, and that of OpenCode's own tool has output.
    const answer = await ask("AFTER", { ...input, directory, result: { output: output?.output, content: output?.content } })
    if (answer.withheld) throw new Error(answer.withheld)
    if (answer.modifiedResult) Object.assign(output, answer.modifiedResult)
    if (answer.additionalContext && output.content) output.content.push({ type: "text", text: answer.additionalContext })
    else if (answer.additionalContext) output.output += answer.additionalContext
  },
})

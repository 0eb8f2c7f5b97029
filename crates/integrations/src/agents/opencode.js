// Written by `aforge install opencode`, and removed by `aforge uninstall opencode`. It runs `aforge hook opencode`.
import { execFile } from "node:child_process"

/** @typedef {(input: object, output: { args: object }) => Promise<void>} Hook */

/** @type {(line: string, call: object) => Promise<string>} */
const ask = (line, call) =>
  new Promise((resolve, reject) => {
    const options = { timeout: 3600000, maxBuffer: 1 << 26 }
    const hook = execFile("/bin/sh", ["-c", line], options, (error, out) => (error ? reject(error) : resolve(out)))
    hook.stdin?.on("error", () => {}).end(JSON.stringify(call))
  })

/** @type {(context: { directory: string }) => Promise<Record<string, Hook>>} */
export const Aforge = async ({ directory }) => ({
  "tool.execute.before": async (input, output) => {
    const answer = JSON.parse((await ask("BEFORE", { ...input, args: output.args, directory })) || "{}")
    if (answer.permissionDecision === "deny") throw new Error(answer.permissionDecisionReason)
    Object.assign(output.args, answer.modifiedArgs)
  },
  "tool.execute.after": async (input) => {
    await ask("AFTER", { ...input, directory }).catch(() => {})
  },
})

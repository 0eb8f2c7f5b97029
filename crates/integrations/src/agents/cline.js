// Written by `aforge install cline`, and removed by `aforge uninstall cline`. It runs `aforge hook cline`.
import { execFile } from "node:child_process"

/** @typedef {{ toolCall: { toolName: string }, input: object, result?: object }} Call */

// Cline carries a call out if its plugin throws, or has not answered in three seconds.
const DEADLINE = 2500

let directory = process.cwd()
/** @type {string | undefined} */
let sessionID

/** @type {(line: string, call: Call) => Promise<Record<string, any>>} */
const ask = (line, { toolCall, input, result }) =>
  new Promise((resolve, reject) => {
    const timer = setTimeout(() => reject(new Error("it needs more time; make the same call again")), DEADLINE)
    const hook = execFile("/bin/sh", ["-c", line], { maxBuffer: 1 << 26 }, (error, out) => {
      clearTimeout(timer)
      if (error) reject(error)
      else resolve(out)
    })
    hook.stdin?.on("error", () => {}).end(JSON.stringify({ tool: toolCall.toolName, args: input, result, directory, sessionID }))
  }).then((out) => JSON.parse(out || "{}"))

export default {
  name: "aforge",
  manifest: { capabilities: ["hooks"] },
  /** @type {(api: object, context: { cwd?: string, session?: { sessionId?: string } }) => void} */
  setup: (_api, context) => {
    directory = context.cwd ?? directory
    sessionID = context.session?.sessionId
  },
  hooks: {
    /** @type {(call: Call) => Promise<object | undefined>} */
    beforeTool: async (call) => {
      try {
        const answer = await ask("BEFORE", call)
        if (answer.permissionDecision === "deny") return { skip: true, reason: answer.permissionDecisionReason }
        return answer.modifiedArgs && { input: answer.modifiedArgs }
      } catch (error) {
        return { skip: true, reason: `aforge gave no answer, so this call is refused and nothing has run: ${error}` }
      }
    },
    /** @type {(call: Call) => Promise<object>} */
    afterTool: async (call) => {
      try {
        const answer = await ask("AFTER", call)
        if (answer.withheld) return { result: { output: answer.withheld, isError: true } }
        return { result: answer.modifiedResult, appendContext: answer.additionalContext }
      } catch (error) {
        return { result: { output: `aforge gave no answer, so this call's result is withheld: ${error}`, isError: true } }
      }
    },
  },
}

// Written by `aforge install opencode`, and removed by `aforge uninstall opencode`. It runs `aforge hook opencode`.
import { execFile } from "node:child_process"

/** @typedef {{ type: string, text?: string, tool?: string, callID: string, sessionID: string, state?: { input: object, error?: string } }} Part */
/** @typedef {{ args: object, output?: string, content?: object[], metadata?: object, parts: Part[], messages: { parts: Part[] }[] }} Output */
/** @typedef {(input: object, output: Output) => Promise<void>} Hook */

const lines = { before: "BEFORE", after: "AFTER", prompt: "PROMPT" }
/** What the model is given of each failed call's error. @type {Map<string, string>} */
const errors = new Map()

/** @type {(line: string, call: object) => Promise<Record<string, any>>} */
const ask = (line, call) =>
  new Promise((resolve, reject) => {
    const options = { timeout: 3600000, maxBuffer: 1 << 26 }
    const hook = execFile("/bin/sh", ["-c", line], options, (error, out) => (error ? reject(error) : resolve(out)))
    hook.stdin?.on("error", () => {}).end(JSON.stringify(call))
  }).then((out) => JSON.parse(out || "{}"))

/** @type {(context: { directory: string }) => Promise<Record<string, Hook>>} */
export const Aforge = async ({ directory }) => ({
  "chat.message": async (input, { parts }) => {
    const prompt = parts.map((part) => part.text ?? "").join("\n")
    await ask(lines.prompt, { ...input, directory, prompt })
  },
  // No hook follows a call that failed, so its error is masked on the way to the model.
  "experimental.chat.messages.transform": async (_input, { messages }) => {
    for (const { tool, callID, sessionID, state } of messages.flatMap((message) => message.parts)) {
      if (!state?.error || state.error.startsWith("aforge ")) continue
      const key = `${sessionID} ${callID}`
      if (!errors.has(key)) {
        const answer = await ask(lines.after, { tool, sessionID, directory, args: state.input, error: state.error })
        errors.set(key, (answer.withheld ?? answer.modifiedResult ?? state.error) + (answer.additionalContext ?? ""))
      }
      state.error = errors.get(key)
    }
  },
  "tool.execute.before": async (input, output) => {
    const answer = await ask(lines.before, { ...input, args: output.args, directory })
    if (answer.permissionDecision === "deny") throw new Error(answer.permissionDecisionReason)
    Object.assign(output.args, answer.modifiedArgs)
  },
  "tool.execute.after": async (input, output) => {
    // An MCP server's result has content, and that of OpenCode's own tool has output.
    const answer = await ask(lines.after, { ...input, directory, result: { output: output?.output, content: output?.content } })
    if (answer.withheld) throw new Error(answer.withheld)
    if (answer.modifiedResult) Object.assign(output, answer.modifiedResult)
    if (answer.additionalContext && output.content) output.content.push({ type: "text", text: answer.additionalContext })
    else if (answer.additionalContext) output.output += answer.additionalContext
  },
})

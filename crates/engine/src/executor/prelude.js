const { readSync } = require("node:fs");

// Nothing that the code prints can pass for a call, since nobody can guess this.
const mark = process.env.AFORGE_CALL_MARK;
delete process.env.AFORGE_CALL_MARK;

// Otherwise a call could sit in a buffer while the code waits for its answer.
for (const stream of [process.stdout, process.stderr]) Reflect.get(stream, "_handle")?.setBlocking(true);

/** @type {(name: string, given?: object) => unknown} */
const tool = (name, given = {}) => {
  process.stdout.write(`${mark}${JSON.stringify([name, given])}\n`);
  const chunks = [];
  while (chunks.at(-1)?.at(-1) !== 10) {
    const chunk = Buffer.alloc(65536);
    const length = readSync(0, chunk);
    if (length === 0) throw new Error("aforge gave no answer");
    chunks.push(chunk.subarray(0, length));
  }
  return JSON.parse(Buffer.concat(chunks).toString());
};

Object.assign(globalThis, { tool });
require("node:vm").runInThisContext(`(async () => {${process.argv.pop()?.replace(/^#!/, "//")}\n})()`, "<code>");

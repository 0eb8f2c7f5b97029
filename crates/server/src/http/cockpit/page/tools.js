// The page at /tools. What a server says of its tools is only ever set as text.

/** @typedef {{type?: string | string[], required?: string[], properties?: Record<string, Schema>}} Schema */
/** @typedef {{name: string, description: string | null, input_schema: Schema}} Tool */

/** @type {Record<string, unknown>} */
const SAMPLES = { string: "example", integer: 1, number: 1, boolean: false, array: [], object: {} };
/** @type {Record<string, string>} */
const TONES = { allow: "good", hold: "caution", deny: "bad" };

/**
 * @template {Element} T
 * @param {ParentNode} parent
 * @param {string} selector
 * @param {new () => T} kind
 * @returns {T}
 */
function find(parent, selector, kind) {
  const element = parent.querySelector(selector);
  if (!(element instanceof kind)) throw new Error(`the page has no ${selector}`);
  return element;
}

/**
 * @param {string} path
 * @param {unknown} [body]
 * @returns {Promise<any>}
 */
async function ask(path, body) {
  const key = find(document, "#key", HTMLInputElement).value.trim();
  const headers = new Headers({ accept: "application/json" });
  if (key) headers.set("authorization", `Bearer ${key}`);
  const request = body === undefined ? { headers } : { headers, method: "POST", body: JSON.stringify(body) };
  const answer = await (await fetch(path, request)).json();
  if (!answer.ok) throw new Error(answer.error.message);
  return answer;
}

/**
 * Returns the fewest arguments that the schema takes.
 * @param {Schema} schema
 * @returns {Record<string, unknown>}
 */
function sampleOf(schema) {
  const typeOf = (/** @type {string} */ name) => [schema.properties?.[name]?.type ?? "string"].flat()[0];
  return Object.fromEntries((schema.required ?? []).map((name) => [name, SAMPLES[typeOf(name)]]));
}

/**
 * @param {string} tool
 * @param {string} typed
 * @param {HTMLElement} place
 * @returns {Promise<void>}
 */
async function showDryRun(tool, typed, place) {
  try {
    const { verdict, decision, reasons } = await ask("/dry-run", { tool, args: JSON.parse(typed) });
    const badge = Object.assign(document.createElement("span"), { className: `badge ${TONES[decision] ?? ""}`, textContent: verdict });
    place.replaceChildren(badge, ` ${reasons[0]}`);
  } catch (error) {
    place.textContent = error instanceof Error ? error.message : String(error);
  }
}

/**
 * @param {Tool} tool
 * @returns {HTMLElement}
 */
function entryFor({ name, description, input_schema: schema }) {
  const copy = document.importNode(find(document, "#tool", HTMLTemplateElement).content, true);
  const entry = find(copy, "details", HTMLDetailsElement);
  const typed = find(entry, "textarea", HTMLTextAreaElement);
  const sample = JSON.stringify(sampleOf(schema), null, 2);
  find(entry, ".name", HTMLElement).textContent = name;
  find(entry, ".description", HTMLElement).textContent = description;
  find(entry, "pre", HTMLElement).textContent = JSON.stringify(schema, null, 2);
  typed.value = sample;
  entry.addEventListener("toggle", () => entry.open && showDryRun(name, sample, find(entry, ".default", HTMLElement)));
  find(entry, "button", HTMLElement).addEventListener("click", () => showDryRun(name, typed.value, find(entry, ".ruling", HTMLElement)));
  return entry;
}

/** @returns {void} */
function narrow() {
  const wanted = find(document, "#find", HTMLInputElement).value.trim().toLowerCase();
  for (const entry of document.querySelectorAll("details")) {
    entry.hidden = !find(entry, "summary", HTMLElement).textContent?.toLowerCase().includes(wanted);
  }
}

/** @returns {Promise<void>} */
async function load() {
  const problem = find(document, "#problem", HTMLElement);
  try {
    find(document, "#tools", HTMLElement).replaceChildren(...(await ask("/tools")).tools.map(entryFor));
    problem.textContent = "";
    narrow();
  } catch (error) {
    problem.textContent = error instanceof Error ? error.message : String(error);
  }
}

find(document, "#find", HTMLInputElement).addEventListener("input", narrow);
find(document, "#access", HTMLFormElement).addEventListener("submit", (event) => {
  event.preventDefault();
  load();
});
load();

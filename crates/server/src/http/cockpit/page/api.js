// Talks to the server, and tells the person when that fails.

import { byId } from "./dom.js";

export const UNREACHABLE = "aforge cannot be reached.";

/** The server's own answer that it will not do something. */
export class Refusal extends Error {
  status = 0;
}

export const token = () => sessionStorage.getItem("token") ?? "";

/** Sets the key that requests carry. An empty one signs the person out. @param {string} key */
export function setToken(key) {
  sessionStorage.setItem("token", key);
  dispatchEvent(new Event("aforge-token"));
}

/** @param {string} path @param {object | string} [body] @param {AbortSignal} [signal] @returns {Promise<any>} */
export async function ask(path, body, signal) {
  const headers = new Headers(token() ? { authorization: `Bearer ${token()}` } : {});
  const post = { method: "POST", body: typeof body === "string" ? body : JSON.stringify(body) };
  const response = await fetch(path, { headers, signal, ...(body === undefined ? {} : post) });
  const reply = await response.json();
  if (!response.ok) throw Object.assign(new Refusal(reply.error.message), { status: response.status });
  return reply;
}

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Refusal ? error.message : UNREACHABLE);

/** Does the work, and shows its failure at the foot of the page. @param {() => unknown} work */
export async function attempt(work) {
  try {
    await work();
    byId("problem").textContent = "";
  } catch (error) {
    if (error instanceof Refusal && error.status === 401) setToken("");
    byId("problem").textContent = messageOf(error);
  }
}

/** @param {string} label @param {string} className @param {(click: MouseEvent) => unknown} act */
export function button(label, className, act) {
  const element = Object.assign(document.createElement("button"), { className, textContent: label });
  element.addEventListener("click", (click) => attempt(() => act(click)));
  return element;
}

/** @param {string} id @param {(fields: URLSearchParams) => unknown} act */
export function onSubmit(id, act) {
  const form = /** @type {HTMLFormElement} */ (byId(id));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    attempt(() => act(new URLSearchParams([...new FormData(form)].map(([name, value]) => [name, String(value)]))));
  });
}

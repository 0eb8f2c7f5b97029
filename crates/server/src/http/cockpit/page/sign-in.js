// Signs the person in, by the code in a link or by a key, and out again.

import { Refusal, ask, attempt, onSubmit, setToken, token } from "./api.js";
import { byId } from "./dom.js";

/** The code leaves the address before it is used, so that the history does not keep it. A used link signs nobody out. */
export async function signInByLink() {
  const code = location.hash.startsWith("#/") ? "" : location.hash.slice(1);
  if (!code) return;
  history.replaceState(null, "", location.pathname);
  const known = token();
  sessionStorage.removeItem("token");
  await attempt(async () => setToken((await ask("/cockpit/session", code)).token));
  if (!token()) setToken(known);
}

onSubmit("sign-in", (fields) => {
  const key = fields.get("key")?.trim() ?? "";
  /** @type {HTMLFormElement} */ (byId("sign-in")).reset();
  if (!/^[ -~]+$/.test(key)) throw new Refusal("That is not a key: it has characters that no key has.");
  setToken(key);
});
byId("sign-out").addEventListener("click", () => {
  setToken("");
  // Nothing that was shown stays in the page.
  location.reload();
});

// Keeps the view in the address's fragment, so that it survives a reload and the browser's Back button works.

/** @typedef {{view: string, id: string, fields: URLSearchParams}} Address */

/** @returns {Address} */
export function current() {
  const [path, query] = location.hash.slice(2).split(/\?(.*)/s);
  const [view, id = ""] = path.split("/");
  return { view, id: new URLSearchParams(`id=${id}`).get("id") ?? "", fields: new URLSearchParams(query) };
}

/** @param {string} view */
export function linkTo(view, id = "", fields = new URLSearchParams()) {
  const query = new URLSearchParams([...fields].filter(([, value]) => value)).toString();
  return `#/${view}${id && `/${encodeURIComponent(id)}`}${query && `?${query}`}`;
}

/** Changes some of the address's fields. An empty value takes one away. @param {Record<string, string>} changes */
export function setFields(changes) {
  const { view, id, fields } = current();
  for (const [name, value] of Object.entries(changes)) fields.set(name, value);
  location.hash = linkTo(view, id, fields);
}

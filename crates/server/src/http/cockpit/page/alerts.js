// Raises a browser notification for each new ticket, once the person has allowed that.

import { byId } from "./dom.js";

/** @type {Map<string, Notification>} */
const raised = new Map();
const permission = () => ("Notification" in window ? Notification.permission : "denied");
const showOffer = () => (byId("notify").hidden = permission() !== "default");

/** @param {import("./tickets.js").Card} card @param {HTMLElement} article */
export function notifyOf(card, article) {
  if (permission() !== "granted") return;
  try {
    const notification = new Notification("aforge: an action is held", { body: card.command.join("\n"), tag: card.id, requireInteraction: true });
    notification.addEventListener("click", () => {
      focus();
      article.focus();
    });
    raised.set(card.id, notification);
  } catch {
    // A phone's browser takes notifications only from a service worker. The tab's title still shows the count.
  }
}

/** @param {string} id */
export function withdrawNotification(id) {
  raised.get(id)?.close();
  raised.delete(id);
}

byId("notify").addEventListener("click", () => Notification.requestPermission().then(showOffer));
showOffer();

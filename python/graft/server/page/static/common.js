// What both pages need: elements, and requests that carry the API key.

export const ROOT = new URL("..", import.meta.url);
const KEY_ITEM = `graft-key ${ROOT.pathname}`;

export const byId = (id) => document.getElementById(id);

/** A new element. Strings among `children` become text nodes, and are never parsed. */
export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** Shows a problem that concerns the whole page, or with "" removes it. */
export function notify(text) {
  const notice = byId("notice");
  if (notice.textContent !== text) notice.textContent = text;
  notice.hidden = !text;
}

// The key lasts as long as the tab. A browser may forbid storage, and then it lasts until a reload.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

let key = withStorage((storage) => storage.getItem(KEY_ITEM)) ?? "";
let keyEntered = null; // while the form is shown, a promise that every refused request waits for

function askForKey() {
  keyEntered ??= new Promise((resolve) => {
    const input = Object.assign(element("input"), { type: "password", required: true });
    input.autocomplete = "off";
    input.ariaLabel = "API key";
    const hint = key
      ? element("p", "error", "The server refused that key.")
      : element("p", "quiet", "It is kept in this tab, and sent only to this server.");
    const title = element("h2", "", "This server needs an API key");
    const form = element("form", "card", title, hint, input, element("button", "primary", "Continue"));
    form.id = "key-form";
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      key = input.value.trim();
      withStorage((storage) => storage.setItem(KEY_ITEM, key));
      form.remove();
      keyEntered = null;
      resolve();
    });
    byId("notice").after(form);
    input.focus();
  });
  return keyEntered;
}

/** Fetches a path of the server, asking for a key until one is accepted. Throws on a refusal. */
export async function request(path, { body, signal } = {}) {
  for (;;) {
    const sentKey = key;
    const headers = body ? { "Content-Type": "application/json" } : {};
    // A header holds bytes, and the server compares the key's UTF-8.
    if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
    const options = { method: body ? "POST" : "GET", body: body && JSON.stringify(body) };
    const response = await fetch(new URL(path, ROOT), { ...options, headers, signal });
    if (response.ok) return response;
    if (response.status !== 401) {
      const reply = await response.json().catch(() => ({}));
      throw new Error(reply.error?.message ?? `The server answered with status ${response.status}.`);
    }
    if (sentKey === key) await askForKey();
  }
}

export const getJson = async (path) => (await request(path)).json();

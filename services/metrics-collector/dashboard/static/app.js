// @ts-check
import { patch } from "./patch.js";

/** @typedef {{title?: string, html?: string, user?: string, trouble?: string, signedOut?: boolean}} Frame */

// The server sends something at least every few seconds.
const silenceMs = 10_000;
const retryMs = 1500;
const toastMs = 8000;
const typingMs = 200;
const keyName = "sublet-key";

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
const page = byId("page");

let following = new AbortController();
let heardAt = "";
let arriving = true;
let toastTimer = 0;
let typingTimer = 0;

function headers() {
  return { "Sublet-Key": localStorage.getItem(keyName) ?? "", "Sublet-Zone": String(-new Date().getTimezoneOffset()) };
}

/**
 * @param {string} action
 * @param {URLSearchParams} body
 */
async function post(action, body = new URLSearchParams()) {
  try {
    const response = await fetch("/do/" + action, { method: "POST", headers: headers(), body });
    return { ok: response.ok, text: await response.text() };
  } catch {
    return { ok: false, text: "The dashboard did not answer, so that may not have been done." };
  }
}

/** @param {string} trouble */
function complain(trouble) {
  const text = trouble && heardAt ? `${trouble} This is how things were at ${heardAt}.` : trouble;
  // Setting it again would have a screen reader say it again.
  if (byId("trouble").textContent !== text) byId("trouble").textContent = text;
  document.body.dataset.state = trouble ? "stale" : "live";
}

function signedOut() {
  following.abort();
  complain("");
  page.replaceChildren();
  arriving = true;
  document.body.dataset.state = "out";
}

/** @param {Frame} frame */
function show(frame) {
  if (frame.signedOut) return signedOut();
  if (frame.trouble) return complain(`Not up to date: ${frame.trouble}.`);
  heardAt = new Date().toLocaleTimeString();
  complain("");
  if (!frame.html) return;
  const model = document.createElement("template");
  model.innerHTML = frame.html;
  if (arriving) page.replaceChildren();
  patch(page, model.content);
  if (arriving) scrollTo(0, 0);
  arriving = false;
  document.title = `${frame.title} · sublet`;
  byId("user").textContent = frame.user ?? "";
}

/**
 * Reads server-sent events with fetch, since EventSource cannot send the key.
 * @param {AbortSignal} left
 */
async function listen(left) {
  const silent = new AbortController();
  const watch = () => setTimeout(() => silent.abort(), silenceMs);
  let watchdog = watch();
  try {
    const response = await fetch("/live" + location.pathname + location.search, { headers: headers(), signal: AbortSignal.any([left, silent.signal]) });
    if (response.status === 401) return signedOut();
    if (!response.ok || !response.body) return complain(`Not up to date: ${(await response.text()).trim().slice(0, 300)}.`);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; ; ) {
      const { value, done } = await reader.read();
      if (done || left.aborted) throw new Error("the stream has ended");
      clearTimeout(watchdog);
      watchdog = watch();
      const events = (rest + value).split("\n\n");
      rest = events.pop() ?? "";
      for (const event of events) show(JSON.parse(event.slice("data: ".length)));
    }
  } catch {
    if (!left.aborted) complain("The connection is lost; trying again.");
  } finally {
    clearTimeout(watchdog);
  }
}

async function follow() {
  following.abort();
  // A browser allows few connections to one host, so a hidden tab gives up its own.
  if (document.hidden) return;
  const { signal } = (following = new AbortController());
  const section = "/" + location.pathname.split("/")[1].replace("members", "");
  for (const link of byId("menu").children) link.ariaCurrent = link.getAttribute("href") === section ? "page" : null;
  while (!signal.aborted) {
    await listen(signal);
    await new Promise((resume) => setTimeout(resume, retryMs));
  }
}

/** @param {URL} url */
function go(url) {
  if (url.pathname !== location.pathname || url.searchParams.get("page") !== new URLSearchParams(location.search).get("page")) {
    arriving = true;
    page.focus({ preventScroll: true });
  }
  history.pushState(null, "", url);
  follow();
}

/** @param {{ok: boolean, text: string}} outcome */
function toast({ ok, text }) {
  Object.assign(byId("toast"), { textContent: text, className: ok ? "" : "failed" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (byId("toast").textContent = ""), ok ? toastMs : 2 * toastMs);
}

/** @param {string} question */
function confirmed(question) {
  const dialog = /** @type {HTMLDialogElement} */ (byId("confirm"));
  byId("question").textContent = question;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((answer) => dialog.addEventListener("close", () => answer(dialog.returnValue === "yes"), { once: true }));
}

/**
 * @param {HTMLFormElement} form
 * @param {string} action
 */
async function submit(form, action) {
  const body = new URLSearchParams();
  for (const field of form.querySelectorAll("input, select")) {
    const { name, value, type, defaultValue } = /** @type {HTMLInputElement} */ (field);
    // A term is shown rounded, so one that was not edited is not sent back.
    if (type !== "text" || value !== defaultValue) body.set(name, value);
  }
  if (form.dataset.confirm && !(await confirmed(form.dataset.confirm))) return;
  const outcome = await post(action, body);
  toast(outcome);
  // Typed text gives way to what the server now has. A choice stays, so that a second tap means what the first did.
  if (outcome.ok && form.querySelector("input:not([type])")) form.reset();
  follow();
}

async function start() {
  const code = new URLSearchParams(location.hash.slice(1)).get("signin");
  if (code) {
    history.replaceState(null, "", location.pathname + location.search);
    const { ok, text } = await post("signin", new URLSearchParams({ code }));
    if (ok) localStorage.setItem(keyName, text);
    byId("refusal").textContent = ok ? "" : text;
  }
  follow();
}

document.addEventListener("click", (event) => {
  const href = event.target instanceof Element && event.target.closest("a")?.getAttribute("href");
  if (!href || !href.startsWith("/") || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(new URL(href, location.href));
});

page.addEventListener("submit", (event) => {
  const form = /** @type {HTMLFormElement} */ (event.target);
  event.preventDefault();
  if (form.dataset.do) submit(form, form.dataset.do);
});

page.addEventListener("input", ({ target }) => {
  if (!(target instanceof HTMLInputElement) || target.type !== "search") return;
  const url = new URL(location.href);
  url.searchParams.delete("page");
  url.searchParams.set("q", target.value);
  history.replaceState(null, "", url);
  clearTimeout(typingTimer);
  typingTimer = setTimeout(follow, typingMs);
});

byId("signout").addEventListener("click", async () => {
  await post("signout");
  localStorage.removeItem(keyName);
  signedOut();
});

// This also comes when a sign-in link is opened over a page, and when the link that skips the menu is followed.
addEventListener("popstate", () => {
  arriving ||= location.hash !== "#page";
  start();
});
document.addEventListener("visibilitychange", follow);
// Another tab has signed in or out.
addEventListener("storage", follow);
start();

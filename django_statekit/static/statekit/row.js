// Keeps a row's page up to date. The server words everything, and the page works without this.
"use strict";

document.addEventListener("DOMContentLoaded", () => {
  const enter = document.getElementById("statekit-enter");
  if (!enter) return;
  const form = enter.form;
  const offline = document.getElementById("statekit-offline");
  const all = (selector, within = form) => [...within.querySelectorAll(selector)];

  let query = location.search; // says which page of the timeline is shown
  let timer;
  let latest; // the controller of the only poll whose answer counts
  let failures = 0;

  // Changes only what differs and moves no node, so that focus, selection and scrolling survive.
  function morph(old, fresh) {
    if (old.nodeType !== Node.ELEMENT_NODE) {
      if (old.data !== fresh.data) old.data = fresh.data;
      return;
    }
    if (old.matches(".statekit-fields")) return;
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || value === old.getAttribute(name)) continue;
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    const isSame = (one, other) => one.nodeName === other.nodeName && one.id === other.id;
    const children = [...fresh.childNodes];
    const left = [...old.childNodes];
    for (const child of children) {
      const index = left.findIndex((node, at) => (child.id || !at) && isSame(node, child));
      if (index < 0) {
        old.insertBefore(child, left[0] ?? null);
        continue;
      }
      for (const passed of left.splice(0, index)) passed.remove();
      morph(left.shift(), child);
    }
    for (const rest of left) rest.remove();
  }

  function held() {
    const keys = all("[data-statekit-key]").map((part) => [part.id, part.dataset.statekitKey]);
    const inUse = all("[data-button][open], [data-button]:has(.typed)");
    return String(new URLSearchParams([...keys, ...inUse.map((o) => ["in_use", o.dataset.button])]));
  }

  function pollIn(seconds) {
    clearTimeout(timer);
    latest?.abort();
    if (!document.hidden) timer = setTimeout(poll, seconds * 1000);
  }

  async function poll() {
    const { signal } = (latest = new AbortController());
    const asked = held();
    const parameters = new URLSearchParams(query);
    parameters.set("_statekit_poll", asked);
    try {
      const response = await fetch(`${location.pathname}?${parameters}`, {
        redirect: "error", // to the login page
        signal: AbortSignal.any([signal, AbortSignal.timeout(30_000)]),
      });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      const answer = response.ok && page.querySelector("[data-wait]");
      if (!answer) throw new Error(`The poll was answered with ${response.status}.`);
      // The answer may lack a form that has been opened meanwhile.
      if (asked !== held()) return pollIn(0);
      show([...answer.children]);
      failures = 0;
      pollIn(Number(answer.dataset.wait));
    } catch {
      if (signal.aborted) return;
      pollIn(Math.min(2 ** failures++, 30));
    }
    offline.hidden = failures < 2;
  }

  function show(parts) {
    for (const part of parts) {
      const old = document.getElementById(part.id);
      if (!old) continue;
      morph(old, part);
      if (old.parentElement.matches(".statekit-canvas")) centreActiveState(old.parentElement);
    }
    showConsequences();
  }

  function centreActiveState(canvas) {
    const state = canvas.querySelector(".state.active:not(.cluster)")?.getBoundingClientRect();
    if (!state) return;
    const box = canvas.getBoundingClientRect();
    canvas.scrollBy(
      state.x + state.width / 2 - box.x - box.width / 2,
      state.y + state.height / 2 - box.y - box.height / 2,
    );
  }

  function showConsequences() {
    for (const force of all(".statekit-force")) {
      const chosen = force.querySelector("select").value;
      for (const each of all("[data-state]", force)) each.hidden = each.dataset.state !== chosen;
    }
  }

  form.addEventListener("input", ({ target }) => {
    target.closest(".statekit-fields")?.classList.add("typed");
    showConsequences();
  });

  enter.value = "save"; // Enter reaches this button only from the row's own fields now.
  form.addEventListener("keydown", (event) => {
    const offer = event.target.closest("[data-button]");
    const isInField = event.target.matches("input, select");
    if (event.key !== "Enter" || event.isComposing || !offer || !isInField) return;
    event.preventDefault();
    offer.querySelector("[type=submit]")?.click();
  });

  // Following the link would lose what has been typed.
  form.addEventListener("click", (event) => {
    const link = event.target.closest(".statekit-history nav a");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey || failures) return;
    event.preventDefault();
    query = link.search;
    pollIn(0);
  });

  // Both requests of a double click must carry the same version.
  form.addEventListener("submit", () => pollIn(10));
  document.addEventListener("visibilitychange", () => pollIn(0));
  for (const canvas of all(".statekit-canvas")) {
    canvas.addEventListener("toggle", () => centreActiveState(canvas));
    centreActiveState(canvas);
  }
  showConsequences();
  pollIn(0.5);
});

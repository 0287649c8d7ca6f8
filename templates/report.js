"use strict";
// Every pane is a listbox. An option's `data-at` holds the keys of the source lines that it comes from.
const status = document.getElementById("status");
const keysOf = (option) => (option.dataset.at || "").split(" ").filter(Boolean);
const isChosen = (option) => option.getAttribute("aria-selected") === "true";
const byKey = new Map();
const panes = new Map();
let chosen = [];

for (const box of document.querySelectorAll("[role=listbox]")) {
  const options = [...box.querySelectorAll("[role=option]")];
  if (!options.length) continue;
  const pane = { box, options, scroller: box.closest(".pane"), current: null };
  panes.set(box, pane);
  makeCurrent(pane, (box.id === "source" && options.find((option) => option.dataset.at)) || options[0]);
  for (const option of options) {
    for (const key of keysOf(option)) {
      if (!byKey.has(key)) byKey.set(key, []);
      byKey.get(key).push(option);
    }
  }
  box.addEventListener("click", (event) => {
    const option = event.target.closest("[role=option]");
    if (!option) return;
    makeCurrent(pane, option);
    option.focus({ preventScroll: true });
    choose(option, pane);
  });
  box.addEventListener("keydown", (event) => press(event, pane));
}

// One option of each pane is in the tab order.
function makeCurrent(pane, option) {
  if (pane.current) pane.current.tabIndex = -1;
  pane.current = option;
  option.tabIndex = 0;
}

// Scrolls the pane alone, so that the page stays where it is.
function reveal({ scroller }, option) {
  if (!scroller) return;
  const frame = scroller.getBoundingClientRect();
  const { top } = option.getBoundingClientRect();
  if (top < frame.top || top > frame.top + frame.height * 0.7) scroller.scrollTop += top - frame.top - frame.height / 5;
}

function choose(option, from) {
  for (const old of chosen) old.removeAttribute("aria-selected");
  const keys = option ? keysOf(option) : [];
  chosen = [...new Set(keys.flatMap((key) => byKey.get(key)))];
  for (const match of chosen) match.setAttribute("aria-selected", "true");
  for (const pane of panes.values()) {
    const matches = pane === from ? [] : pane.options.filter(isChosen);
    const first = (pane.box.id === "backward" && matches.find((match) => match.matches(".backward"))) || matches[0];
    if (!first) continue;
    makeCurrent(pane, first);
    reveal(pane, first);
  }
  status.textContent = option ? describe() : "";
}

function describe() {
  const lines = chosen.filter((match) => match.closest("#source"));
  if (!lines.length) return "This has no counterpart in the other panes.";
  const place = lines[0].closest("[data-file]").dataset.file + ":" + lines[0].dataset.n;
  const code = chosen.filter((match) => match.closest("#forward, #backward"));
  const counts = ["forward", "backward", "recomputed"]
    .map((role) => [code.filter((match) => match.classList.contains(role)).length, role])
    .filter(([count]) => count)
    .map(([count, role]) => count + " " + role);
  const others = lines.length > 1 ? " and " + (lines.length - 1) + " more" : "";
  return place + others + " → " + (counts.length ? counts.join(", ") + " lines" : "no statement of its own");
}

function press(event, pane) {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const { options, box } = pane;
  const at = options.indexOf(pane.current);
  const [along, across] = [["ArrowUp", "ArrowDown"], ["ArrowLeft", "ArrowRight"]];
  const [[back, on], [before, after]] = box.hasAttribute("aria-orientation") ? [across, along] : [along, across];
  const steps = { [back]: -1, [on]: 1, PageUp: -20, PageDown: 20, Home: -Infinity, End: Infinity };
  let target = null;
  if (event.shiftKey && across.includes(event.key)) {
    pane.scroller?.scrollBy(event.key === "ArrowLeft" ? -120 : 120, 0);
  } else if (event.key in steps) {
    target = options[Math.max(0, Math.min(options.length - 1, at + steps[event.key]))];
  } else if (event.key === "n" || event.key === "p") {
    const rest = [...options.slice(at + 1), ...options.slice(0, at)];
    target = event.key === "n" ? rest.find(isChosen) : rest.findLast(isChosen);
  } else if (event.key === before || event.key === after) {
    const all = [...panes.values()];
    all[all.indexOf(pane) + (event.key === after ? 1 : -1)]?.current.focus();
  } else if (event.key === "Enter" || event.key === " ") {
    choose(pane.current, pane);
  } else if (event.key === "Escape") {
    choose(null, pane);
  } else {
    return;
  }
  event.preventDefault();
  if (target) {
    makeCurrent(pane, target);
    target.focus();
  }
}

for (const svg of document.querySelectorAll(".drawing svg")) {
  // Not a focus listener on the drawing itself, which would put that in the tab order.
  svg.parentNode.addEventListener("focusin", ({ target }) => {
    for (const edge of svg.querySelectorAll(".traced")) edge.classList.remove("traced");
    for (const edge of svg.querySelectorAll(`[data-ends~="${target.dataset.node}"]`)) edge.classList.add("traced");
  });
  for (const button of svg.closest("section").querySelectorAll("[data-zoom]")) {
    button.addEventListener("click", () => {
      const factor = Number(button.dataset.zoom);
      const top = svg.parentNode.scrollTop * factor;
      svg.style.width = svg.getBoundingClientRect().width * factor + "px";
      svg.style.maxWidth = "none";
      svg.parentNode.scrollTop = top;
    });
  }
}

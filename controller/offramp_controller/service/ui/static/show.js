// Draws what the daemon sent.

import { NONE, amount, bar, chart, count, duration } from "./parts.js";
import { element, percent, setText, sum } from "./parts.js";

const $ = (selector) => document.querySelector(selector);
const PARTS = ["deciding", "waiting", "transfer", "running"];
const LEVELS = { ready: "good", draining: "idle", "set aside": "warning" };
const REASONS = 3;

const chip = (level, text) => element("span", `chip ${level}`, text);
const sentence = (text) => text[0].toUpperCase() + text.slice(1);
const holdsSelection = (target) =>
  !getSelection().isCollapsed && target.contains(getSelection().anchorNode);

export function showVerdict({ level, headline, reasons }) {
  $("#verdict").dataset.level = level;
  setText($("#verdict h1"), headline);
  if ($("#verdict ul").textContent !== reasons.join("")) {
    $("#verdict ul").replaceChildren(...reasons.map((reason) => element("li", "", reason)));
  }
  document.title = `${headline} · Offramp`;
}

function outcomes(counts, words) {
  const some = words.filter((word) => counts[word]);
  return some.map((word) => `${count(counts[word])}_${word}`.replaceAll("_", "\u00a0")).join(" · ");
}

function showFigures(site) {
  const span = site.recent_s < 58 ? `last ${Math.ceil(site.recent_s)} s` : "last minute";
  for (const label of document.querySelectorAll(".span")) setText(label, span);
  const oldestS = site.points[0]?.[0] ?? 0;
  const spanS = Math.min(Math.ceil(Math.max(oldestS, 1) / 60) * 60, site.charted_s);
  const draw = (id, column, options) =>
    $(`${id} .chart`).replaceChildren(
      ...chart(site.points.map((point) => [point[0], point[column]]), { spanS, ...options }),
    );

  setText($("#drop-rate .figure"), percent(site.drop_rate));
  const ended = outcomes(site.outcomes, ["on_time", "missed", "refused", "failed"]);
  setText($("#drop-rate .note"), ended || "Tasks that are missed, refused or failed");
  const label = (share) => `${Math.round(100 * share)}%`;
  draw("#drop-rate", 1, { leastTop: 0.2, label, threshold: site.high_drop_rate });

  setText($("#load-cv .figure"), site.load_cv?.toFixed(2) ?? NONE);
  draw("#load-cv", 2, { leastTop: 1, label: String });

  const refused = sum(site.refusals.map(([, tasks]) => tasks));
  setText($("#refusals .figure"), count(refused));
  const rows = site.refusals.map(([reason, tasks, meaning], index) =>
    element(
      "li",
      "",
      element("b", "", reason),
      bar(["", tasks / refused]),
      element("span", "number", count(tasks)),
      index < REASONS ? element("span", "note", sentence(meaning)) : "",
    ),
  );
  if (!refused) rows.push(element("li", "note", "The controller refused no task"));
  $("#refusals ul").replaceChildren(...rows);
}

function nodeCells(node) {
  const learned = node.learned.map(([service, runS]) =>
    element("span", "pair", element("bdi", "", service), " ", element("b", "", duration(runS))),
  );
  if (node.unlisted) learned.push(element("span", "pair", `and ${count(node.unlisted)} more`));
  const level = node.load >= 0.8 ? "warning" : "";
  return [
    [node.name],
    [chip(LEVELS[node.state] ?? "bad", node.state)],
    [element("span", "gauge", bar([level, node.load]), node.load.toFixed(2))],
    [count(node.tasks)],
    [count(node.misses)],
    [count(node.misses_in_all)],
    [duration(node.mean_run_s)],
    learned.length ? learned : [node.mean_run_s === null ? NONE : "as declared"],
  ];
}

function serviceCells(service, highDropRate) {
  const rate = service.tasks ? service.drops / service.tasks : null;
  const level = !service.ready ? "bad" : service.ready < service.nodes ? "warning" : "good";
  const ready = service.nodes ? `${count(service.ready)} of ${count(service.nodes)}` : "not offered";
  return [
    [service.name],
    [chip(level, ready)],
    [element("span", "gauge", bar([rate > highDropRate ? "bad" : "", rate ?? 0]), percent(rate))],
    [count(service.tasks)],
    [count(service.tasks_in_all)],
  ];
}

function showTable(id, listing, cellsOf, whenEmpty, isAsked) {
  const heads = [...document.querySelectorAll(`${id} th`)];
  const search = $(`${id} input`);
  const row = (item) => {
    const cells = cellsOf(item).map((children, column) => {
      const cell = element("td", heads[column].className, ...children);
      cell.dataset.label = heads[column].dataset.short ?? heads[column].textContent;
      cell.classList.toggle("quiet", ["0", NONE].includes(cell.textContent));
      return cell;
    });
    return element("tr", "", ...cells);
  };
  if (isAsked || !holdsSelection($(`${id} tbody`))) {
    $(`${id} tbody`).replaceChildren(...listing.rows.map(row));
  }
  $(`${id} table`).hidden = !listing.found;
  search.hidden = listing.pages < 2 && !search.value && search !== document.activeElement;
  setText($(`${id} .empty`), listing.found ? "" : search.value ? "None has that name." : whenEmpty);
  const [previous, place, next] = $(`${id} .pager`).children;
  $(`${id} .pager`).hidden = listing.pages < 2;
  $(`${id} .pager`).dataset.page = listing.page;
  setText(place, `Page ${count(listing.page + 1)} of ${count(listing.pages)}`);
  previous.disabled = listing.page === 0;
  next.disabled = listing.page >= listing.pages - 1;
}

function dropItem(drop) {
  const wholeS = Math.max(drop.delay_s ?? 0, sum(drop.split));
  const known = PARTS.map((part, i) => [part, drop.split[i]]).filter(([, s]) => s !== null);
  const keys = known.map(([part, s]) =>
    element("span", "pair", element("i", `key ${part}`), `${part} `, element("b", "", duration(s))),
  );
  const about = [
    element("bdi", "", drop.service),
    drop.is_step ? ", a pipeline’s step, from " : " from ",
    element("bdi", "", drop.terminal),
    ...(drop.node ? [" on ", element("bdi", "", drop.node)] : []),
    drop.age_s < 1 ? " · just now" : ` · ${duration(Math.round(drop.age_s))} ago`,
  ];
  const times = [];
  if (drop.delay_s) times.push(`took ${duration(drop.delay_s)}`);
  if (drop.deadline_s) times.push(`deadline ${duration(drop.deadline_s)}`);
  const level = drop.outcome === "refused" ? "warning" : "bad";
  return element(
    "li",
    "",
    element(
      "div",
      "",
      element("p", "", chip(level, drop.outcome), element("code", "", drop.id)),
      element("p", "cause", drop.cause),
      element("p", "note", ...about),
    ),
    element(
      "div",
      "split",
      element("p", "note", sentence(times.join(", ") || " ")),
      known.length && wholeS ? bar(...known.map(([part, s]) => [part, s / wholeS])) : "",
      element("p", "note", ...keys),
    ),
  );
}

function showDrops({ rows, kept }, isAsked) {
  const list = $("#drops ol");
  const search = $("#drops input").value;
  const isPointedAt = matchMedia("(hover: hover)").matches && list.matches(":hover");
  const isHeld = !isAsked && (isPointedAt || holdsSelection(list));
  setText($("#drops small"), isHeld ? "paused while you read" : "");
  if (isHeld) return;
  list.replaceChildren(...rows.map(dropItem));
  const notFound =
    `That id is not among the last ${count(kept)} missed, failed or refused tasks. ` +
    "It may have been on time, or not be reported yet. " +
    "With --outcome-log, the daemon keeps every outcome.";
  setText($("#drops .empty"), rows.length ? "" : search ? notFound : "No task has been dropped.");
}

// `isAsked`: the viewer has just searched or turned a page, so no list is held still.
export function show(site, isAsked) {
  showVerdict(site.verdict);
  showFigures(site);
  const states = Object.entries(site.nodes.states).map(([state, n]) => `${count(n)} ${state}`);
  setText($("#nodes small"), states.join(" · "));
  showTable("#nodes", site.nodes, nodeCells, "No node has joined.", isAsked);
  setText($("#services small"), site.services.in_all ? count(site.services.in_all) : "");
  const cells = (service) => serviceCells(service, site.high_drop_rate);
  showTable("#services", site.services, cells, "No node offers a service.", isAsked);
  showDrops(site.drops, isAsked);

  const words = ["on_time", "missed", "refused", "failed", "unreported"];
  const facts = [
    `Since the start: ${outcomes(site.outcomes_in_all, words) || "no tasks"}.`,
    `Now: ${count(site.open_tasks)} open, ${count(site.held_tasks)} waiting for a slot.`,
  ];
  if (site.spent) facts.push(`Spent: ${amount(site.spent)}.`);
  if (site.budget_left !== null) facts.push(`Budget left: ${amount(site.budget_left)}.`);
  setText($("#in-all"), facts.join(" "));
  setText($("#about"), `Offramp ${site.version} · policy ${site.policy}, revision ${site.revision}`);
}

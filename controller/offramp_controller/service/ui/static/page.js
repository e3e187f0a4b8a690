// Asks the daemon for the site whenever it has a new reading, while the page is in sight.

import { duration } from "./parts.js";
import { show, showVerdict } from "./show.js";

const TIMEOUT_MS = 3000;
const RETRY_MS = 1000;
const TYPING_MS = 150;
const MARGIN_MS = 10; // past the time at which a reading goes stale

const main = document.querySelector("main");
const query = new URLSearchParams();
let timer;
let latest = 0; // the number of the only request whose answer counts
let isAsked = false;
let heardAt = null;

function askIn(delayMs) {
  clearTimeout(timer);
  latest += 1;
  timer = setTimeout(ask, delayMs);
}

function lost(headline, advice) {
  const age = duration(Math.max(Math.round((Date.now() - heardAt) / 1000), 1));
  const reasons = heardAt ? [advice, `The figures below are ${age} old.`] : [advice];
  showVerdict({ level: "lost", headline, reasons });
  main.classList.add("stale");
}

async function fetchSite() {
  try {
    const address = `${location.origin}${location.pathname}/data?${query}`;
    const reply = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const site = reply.ok ? await reply.json() : null;
    return { site, status: reply.status, freshS: Number(reply.headers.get("Fresh-For") ?? 1) };
  } catch {
    return {};
  }
}

async function ask() {
  if (document.hidden) return;
  const number = latest;
  const { site, status, freshS } = await fetchSite();
  if (number !== latest) return;
  if (status === 401 || status === 403) {
    lost("The token is not accepted", "Reload this page, and give an operator’s token.");
    return;
  }
  askIn(site ? 1000 * freshS + MARGIN_MS : RETRY_MS);
  if (site) {
    heardAt = Date.now();
    show(site, isAsked);
    isAsked = main.hidden = false;
    main.classList.remove("stale");
  } else {
    const what = status ? `Its address answers with the status ${status}` : "It does not answer";
    lost("The daemon is unreachable", `${what}. This page keeps trying.`);
  }
}

function change(key, value, delayMs) {
  query.set(key, value);
  isAsked = true;
  askIn(delayMs);
}

for (const list of ["nodes", "services", "drops"]) {
  const search = document.querySelector(`#${list} input`);
  search.addEventListener("input", () => {
    query.delete(`${list}_page`);
    change(list, search.value.slice(-1000), TYPING_MS);
  });
  const pager = document.querySelector(`#${list} .pager`);
  const turn = (by) => () => change(`${list}_page`, Number(pager.dataset.page) + by, 0);
  pager?.firstElementChild.addEventListener("click", turn(-1));
  pager?.lastElementChild.addEventListener("click", turn(1));
}
document.addEventListener("visibilitychange", () => askIn(0));
askIn(0);

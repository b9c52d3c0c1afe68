// Swaps the report for a new one every two seconds, and keeps the last one when the meter has gone.
let answeredAt = new Date();

async function refresh() {
  const response = await fetch(location.pathname, {
    headers: { Accept: "text/html" },
    cache: "no-store",
    signal: AbortSignal.timeout(15000),
  });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const shown = document.querySelector("main");
  const fresh = page.querySelector("main");
  if (!response.ok || !fresh) throw new Error(response.statusText);
  answeredAt = new Date();
  if (!getSelection().isCollapsed && !shown.classList.contains("gone")) return; // someone is copying a stack
  const opened = [...shown.querySelectorAll("details")].map((each) => each.open);
  fresh.querySelectorAll("details").forEach((each, index) => (each.open = opened[index] ?? each.open));
  const scrolled = [...shown.querySelectorAll(".wide")].map((each) => each.scrollLeft);
  shown.replaceWith(fresh);
  fresh.querySelectorAll(".wide").forEach((each, index) => (each.scrollLeft = scrolled[index] ?? 0));
  document.title = page.title;
}

function sayItHasGone() {
  const shown = document.querySelector("main");
  if (shown.classList.contains("closed")) return;
  shown.classList.add("gone");
  document.getElementById("notice").textContent =
    "The run has ended, or can no longer be reached. " +
    `These are its last figures, from ${answeredAt.toLocaleTimeString()}.`;
}

async function keepRefreshing() {
  if (!document.hidden) await refresh().catch(sayItHasGone);
  setTimeout(keepRefreshing, 2000);
}

setTimeout(keepRefreshing, 2000);

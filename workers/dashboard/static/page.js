// Keeps the quota page current. The server draws and escapes every part; this only puts them in place.
(() => {
  const EVERY_MS = 2000, TYPING_MS = 200, DEADLINE_MS = 20000;
  const [page, problem, search, which, customers] =
    ["page", "problem", "search", "show", "customers"].map((name) => document.getElementById(`tp-${name}`));
  const shown = {};
  // The list's state is kept in the address, so that Back from a customer, a reload and a link all find it again.
  const asked = new URLSearchParams(location.search);
  let timer, turn = 0, pageNumber = Math.max(parseInt(asked.get("page")) || 1, 1);
  search.value = asked.get("search") ?? "";
  which.value = asked.get("show") === "low" ? "low" : "all";

  const query = () => new URLSearchParams({search: search.value, show: which.value, page: pageNumber});

  async function read() {
    try {
      const url = new URL(page.dataset.live, location.origin);
      url.search = query();
      const response = await fetch(url, {signal: AbortSignal.timeout(DEADLINE_MS), redirect: "manual"});
      if (response.ok || response.status === 503) return await response.json();
      return {problem: "Flower refused the update; reload the page to log in again or to see why"};
    } catch {
      return {problem: "Flower is not answering"};
    }
  }

  function show(reply) {
    problem.hidden = !reply.problem;
    page.classList.toggle("tp-stale", Boolean(reply.problem));
    if (reply.problem) {
      const age = shown.models ? " The figures below are the last ones read." : "";
      problem.textContent = `${reply.problem.replace(/\.$/, "")}. Trying again.${age}`;
      return;
    }
    for (const [name, html] of Object.entries(reply)) {
      const part = document.getElementById(`tp-${name}`), selection = getSelection();
      // Replacing a part would drop the text that someone is about to copy from it.
      const isCopying = name !== "models" && !selection.isCollapsed && part.contains(selection.anchorNode);
      if (html !== shown[name] && !isCopying) redraw(part, shown[name] = html);
    }
  }

  function redraw(part, html) {
    const focused = part.contains(document.activeElement) && document.activeElement.textContent;
    part.innerHTML = html;
    [...part.querySelectorAll("a, button")].find((each) => each.textContent === focused)?.focus({preventScroll: true});
  }

  function refreshIn(delayMs) {
    const mine = ++turn;
    clearTimeout(timer);
    timer = setTimeout(async () => {
      const reply = await read();
      if (mine !== turn) return;
      show(reply);
      if (!document.hidden) refreshIn(EVERY_MS);
    }, delayMs);
  }

  function turnTo(number, delayMs) {
    pageNumber = number;
    history.replaceState(null, "", `?${query()}`);
    refreshIn(delayMs);
  }

  search.addEventListener("input", () => turnTo(1, TYPING_MS));
  which.addEventListener("change", () => turnTo(1, 0));
  customers.addEventListener("click", ({target}) => target.dataset.page && turnTo(Number(target.dataset.page), 0));
  document.addEventListener("visibilitychange", () => refreshIn(0));
  refreshIn(0);
})();

// The table of pods, which ends with the tiers that they share.

const MOST_ROWS = 500;
const NAME_ORDER = new Intl.Collator("en", { numeric: true });
const FAULTS = { gaps: "gap", orphans: "orphan", rejected: "rejection", restarts: "restart" };
const podTable = { pods: [], rates: new Map(), column: "state", direction: -1 };

const numBlocks = (pod) => sum(Object.values(pod.blocks));
const byName = (a, b) => NAME_ORDER.compare(a.pod, b.pod) || a.dp_rank - b.dp_rank;
const SORT_KEYS = {
  state: (pod) => ["live", "unknown", "partial", "down"].indexOf(pod.state),
  blocks: numBlocks,
  rate: (pod) => podTable.rates.get(streamName(pod)) ?? -1,
  faults: (pod) => sum(Object.keys(FAULTS).map((name) => pod[name])) + pod.doubts.length,
};

function comparePods(a, b) {
  const key = SORT_KEYS[podTable.column];
  return !b.isShared - !a.isShared || podTable.direction * (key ? key(a) - key(b) : byName(a, b)) || byName(a, b);
}

function podRow(pod, mostBlocks, showsRank) {
  const rate = podTable.rates.get(streamName(pod));
  const faults = Object.entries(FAULTS).filter(([name]) => pod[name]).map(([name, noun]) => counted(pod[name], noun));
  const doubts = element("div", "small", pod.doubts.map((doubt) => doubt.split(",")[0]).join("; "));
  doubts.title = pod.doubts.join("; ");
  const summary = faults.join(", ") || (pod.doubts.length ? "" : "none");
  const name = pod.isShared ? pod.pod.split("@")[0] : pod.pod;
  const scope = pod.isShared ? `shared tier of ${pod.model}` : pod.model;
  return element(
    "tr",
    "",
    element("td", "", element("div", "name", name), element("div", "small", scope, showsRank && ` · rank ${pod.dp_rank}`, pod.routing_group && ` · group ${pod.routing_group}`)),
    element("td", "", statePill(pod.state)),
    element("td", "", !pod.isShared && tierBar(pod.blocks, mostBlocks), element("div", "small", numBlocks(pod) ? tierLegend(pod.blocks) : "empty")),
    element("td", "number optional", rate === undefined ? "–" : rate.toFixed(1)),
    element("td", "optional muted", summary, doubts),
  );
}

function whyRowsAreMissing(numMatching) {
  if (podTable.pods === null) return "The pods are unknown while the store is away.";
  if (!podTable.pods.length) return "No engine has published an event yet.";
  if (!numMatching) return "No pod matches the filter.";
  return numMatching > MOST_ROWS ? `${whole(numMatching - MOST_ROWS)} more are not shown. Filter or sort to see them.` : "";
}

function drawPods() {
  const pods = podTable.pods ?? [];
  const engines = pods.filter((pod) => !pod.isShared);
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const matches = (pod) => words.every((word) => `${pod.pod} ${pod.model} ${pod.routing_group ?? ""} ${pod.state}`.toLowerCase().includes(word));
  const matching = pods.filter(matches).sort(comparePods);
  const mostBlocks = Math.max(0, ...engines.map(numBlocks));
  const ranked = new Set(pods.filter((pod) => pod.dp_rank).map((pod) => pod.pod));
  const rows = matching.slice(0, MOST_ROWS).map((pod) => podRow(pod, mostBlocks, ranked.has(pod.pod)));
  fill(byId("pod-table").querySelector("tbody"), rows);
  byId("pod-table").hidden = !rows.length;
  const scale = `A bar compares a pod's blocks with the most that any pod holds, which is ${whole(mostBlocks)}.`;
  setText(byId("bar-scale"), `${scale} It does not show how full a cache is, since events do not give its size.`);
  byId("bar-scale").hidden = !rows.length || !mostBlocks;

  const states = Object.keys(STATE_TONES).map((state) => [engines.filter((pod) => pod.state === state).length, state]);
  setText(byId("pod-counts"), states.filter(([count]) => count).map((pair) => pair.join(" ")).join(" · "));
  const note = whyRowsAreMissing(matching.length);
  setText(byId("no-pods"), note);
  byId("no-pods").hidden = !note;
  for (const heading of document.querySelectorAll("th[data-sort]")) {
    if (heading.dataset.sort !== podTable.column) heading.removeAttribute("aria-sort");
    else heading.setAttribute("aria-sort", podTable.direction > 0 ? "ascending" : "descending");
  }
}

/** `pods` is null while the store is away. */
function showPods(pods, rates) {
  Object.assign(podTable, { pods, rates });
  drawPods();
}

function sortBy(column) {
  const firstDirection = column === "pod" ? 1 : -1;
  podTable.direction = column === podTable.column ? -podTable.direction : firstDirection;
  podTable.column = column;
  drawPods();
}

byId("filter").addEventListener("input", drawPods);
for (const heading of document.querySelectorAll("th[data-sort]")) {
  heading.addEventListener("click", () => sortBy(heading.dataset.sort));
}

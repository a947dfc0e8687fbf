// Polling the service, and asking for its key.

const POLL_SECONDS = 2;
const OVERVIEW_SECONDS = 10;
let lastAnswered = null;
let nextPoll = null;

function showStatus(text, tone, banner = "") {
  setText(byId("status"), text);
  byId("status").className = `pill ${tone}`;
  setText(byId("banner"), banner);
  byId("banner").hidden = !banner;
}

function showOverview(overview) {
  const { findings, pods } = overview;
  lastAnswered = new Date();
  byId("login").hidden = true;
  byId("main").hidden = false;
  byId("main").classList.remove("stale");
  if (pods === null) showStatus("Store away", "error");
  else if (findings.length) showStatus(counted(findings.length, "finding"), findings[0].severity);
  else showStatus("Healthy", "good");
  const role = overview.role === "all" ? "" : ` · ${overview.role} replica`;
  setText(byId("about"), `${overview.version} · ${overview.core} core · ${overview.store} store${role}`);
  showFindings(findings);
  const streams = pods && [...pods, ...overview.shared_tiers.map((tier) => ({ ...tier, isShared: true }))];
  showPods(streams, showTraffic({ ...overview, pods: streams }));
  showReplicas(overview.replicas, streams);
  if (pods) showModels(pods);
}

function showAway(error) {
  const age = lastAnswered ? ` What you see is from ${lastAnswered.toLocaleTimeString()}.` : "";
  showStatus("Unreachable", "error", `${error.message}.${age} The page keeps trying.`);
  byId("main").classList.add("stale");
  showTraffic(null);
}

function askForKey(problem) {
  showStatus("Locked", "");
  apiKey.save("");
  byId("main").hidden = true;
  byId("login").hidden = false;
  setText(byId("login-error"), problem);
  byId("key").focus();
}

/** It stops while the page is locked. */
async function poll() {
  try {
    showOverview(await ask("v1/overview", OVERVIEW_SECONDS));
  } catch (error) {
    if (error.status === 401) return askForKey(apiKey.value ? "That is not the key." : "");
    showAway(error);
  }
  clearTimeout(nextPoll);
  nextPoll = setTimeout(poll, 1000 * POLL_SECONDS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[!-~]+$/.test(key)) return askForKey("A key holds only printable ASCII characters, and no spaces.");
  apiKey.save(key);
  poll();
});

apiKey.load();
poll();

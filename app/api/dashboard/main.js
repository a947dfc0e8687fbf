// Polling the service.

const POLL_SECONDS = 2;
const OVERVIEW_SECONDS = 10;
let lastAnswered = null;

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
  dateMatch(overview);
}

function showAway(error) {
  const age = lastAnswered ? ` What you see is from ${lastAnswered.toLocaleTimeString()}.` : "";
  showStatus("Unreachable", "error", `${error.message}.${age} The page keeps trying.`);
  byId("main").classList.add("stale");
  showTraffic(null);
  dateMatch(null);
}

async function poll() {
  let pauseSeconds = POLL_SECONDS;
  try {
    showOverview(await ask("v1/overview", OVERVIEW_SECONDS));
  } catch (error) {
    if (error.status === 401) {
      showStatus("Locked", "");
      byId("main").hidden = true;
      await askForKey(error);
      pauseSeconds = 0;
    } else {
      showAway(error);
    }
  }
  setTimeout(poll, 1000 * pauseSeconds);
}

apiKey.load();
poll();

// The box that shows each pod's match for a prompt.

const EXPLAIN_SECONDS = 90;
const EXCERPT_CHARACTERS = 32;
const FRESH_SECONDS = 60;
const NEEDS_SCORE_KEY = "A --read-key cannot ask whether a prompt is cached. Matches need a --score-key or an --api-key.";
let latestQuestion = 0;
let latestOverview = null;
/** The match on show, as `{time, text, started, streams, change}`, or null. */
let shownMatch = null;
/** A second key, for a page that was opened with one that only reads. It lasts until a reload. */
let scoreKey;

function excerpt(row) {
  if (!row.text_before && !row.text_after) return null;
  const shown = (characters) => characters.join("").replaceAll("\n", "↵");
  const before = shown([...(row.text_before ?? "")].slice(-EXCERPT_CHARACTERS));
  const after = shown([...(row.text_after ?? "")].slice(0, EXCERPT_CHARACTERS));
  return element("div", "excerpt", element("mark", "", before), after);
}

function matchItem(row, numTokens, showsRank) {
  const total = numTokens === null ? " tokens" : ` of ${counted(numTokens, "token")}`;
  const amount = element("span", "amount", element("b", "", whole(row.cached_tokens)), element("span", "muted", `${total} · score ${row.score.toFixed(2)}`));
  const name = element("span", "name", row.pod, showsRank && ` · rank ${row.dp_rank}`);
  const doubt = row.state === "live" ? !row.exact && element("span", "pill warning", "inexact") : statePill(row.state);
  const isMixed = Object.keys(row.tiers).some((tier) => tier !== "gpu");
  return element(
    "li",
    "",
    element("div", "row", name, doubt, amount),
    tierBar(row.tiers, numTokens),
    element("div", "small", isMixed && tierLegend(row.tiers), row.message),
    row.cached_tokens > 0 && excerpt(row),
  );
}

/** What has made the match doubtful since it was made, if anything. */
function changeSince(match, overview, age) {
  // Another replica behind the same address also has another start, but was running at the time.
  if (overview.started !== match.started && overview.uptime_seconds < age) return "kvindex has restarted";
  if (!overview.pods) return "";
  const now = new Map(overview.pods.map((pod) => [streamName(pod), pod]));
  for (const before of match.streams) {
    const after = now.get(streamName(before));
    if (!after) return `${before.pod} has gone`;
    if (after.model !== before.model) return `${before.pod} has changed its model`;
    if (after.restarts > before.restarts) return `${before.pod} has restarted`;
    if (after.state === "down" && before.state !== "down") return `${before.pod} has gone down`;
  }
  return "";
}

/** Says how old the match is, and dims it if it may no longer hold. `overview` is null if none came. */
function dateMatch(overview) {
  latestOverview = overview ?? latestOverview;
  byId("match-age").hidden = !shownMatch;
  if (!shownMatch) return byId("try").classList.remove("outdated");
  const age = (Date.now() - shownMatch.time) / 1000;
  if (overview) shownMatch.change ||= changeSince(shownMatch, overview, age);
  const change = shownMatch.change || (byId("prompt").value === shownMatch.text ? "" : "the prompt has been edited");
  const ago = age < 60 ? `${Math.floor(age)} s` : `${whole(Math.floor(age / 60))} min`;
  const isOutdated = Boolean(change) || age >= FRESH_SECONDS;
  const advice = isOutdated ? ` Since then, ${change || "the caches may have changed"}. Match it again.` : "";
  setText(byId("match-age"), `Matched at ${shownMatch.time.toLocaleTimeString()}, ${ago} ago.${advice}`);
  byId("try").classList.toggle("outdated", isOutdated);
}

function showAnswer(lines, items = [], match = null) {
  shownMatch = match;
  dateMatch(null);
  byId("verdict").replaceChildren(...lines);
  byId("matches").replaceChildren(...items);
  byId("matches").hidden = !items.length;
}

function showExplanation({ model, prompt_tokens: numTokens, pods, warnings }, form, text) {
  const size = numTokens === null ? "Not tokenized" : counted(numTokens, "token");
  const holders = pods.filter((row) => row.cached_tokens).length;
  const cut = pods.length > MOST_ROWS && ` The best ${MOST_ROWS} are shown.`;
  const ranked = new Set(pods.filter((row) => row.dp_rank).map((row) => row.pod));
  const listed = new Set(pods.map(streamName));
  const streams = (latestOverview.pods ?? []).filter((pod) => listed.has(streamName(pod)));
  showAnswer(
    [
      element("p", "muted", `Read as ${form}. ${size}${model ? ` for the model ${model}` : ""}, with a match on ${whole(holders)} of ${counted(pods.length, "pod")}.`, cut),
      ...warnings.map(({ code, message }) => element("p", "small", element("span", "pill warning", code), ` ${message}`)),
    ],
    pods.slice(0, MOST_ROWS).map((row) => matchItem(row, numTokens, ranked.has(row.pod))),
    { time: new Date(), text, started: latestOverview.started, streams, change: "" },
  );
}

const showProblem = (text) => showAnswer([element("p", "problem", text)]);

async function explainPrompt() {
  const [question, text] = [++latestQuestion, byId("prompt").value];
  if (!text) return showProblem("Paste a prompt first.");
  showAnswer([element("p", "muted", "Matching…")]);
  let reading;
  try {
    reading = readPrompt(text, byId("form").value);
    const path = reading.api ? `v1/explain?api=${reading.api}` : "v1/explain";
    const body = withModel(reading, byId("model").value);
    const explanation = await ask(path, EXPLAIN_SECONDS, body, scoreKey);
    if (question !== latestQuestion) return;
    byId("unlock-matches").hidden = true;
    showExplanation(explanation, reading.form, text);
  } catch (error) {
    if (question !== latestQuestion) return;
    const wantsKey = error.status === 401 && !isKeyless(error);
    if (wantsKey) byId("unlock-matches").hidden = false;
    if (wantsKey && (scoreKey || apiKey.value)) return showProblem(isWrongKind(error) ? NEEDS_SCORE_KEY : "That is not the key.");
    showProblem(`${reading ? `Read as ${reading.form}. ` : ""}${error.message}.`);
  }
}

/** An answer that is still on its way is dropped too. */
function clearMatch() {
  latestQuestion += 1;
  showAnswer([]);
}

function showModels(pods) {
  const [select, chosen] = [byId("model"), byId("model").value];
  const models = [...new Set(pods.map((pod) => pod.model))].sort();
  fill(select, models.map((model) => new Option(model, model)));
  if (models.includes(chosen) && select.value !== chosen) select.value = chosen;
  select.hidden = models.length < 2;
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  explainPrompt();
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) explainPrompt();
});
byId("prompt").addEventListener("input", () => dateMatch(null));
byId("form").addEventListener("change", clearMatch);
byId("model").addEventListener("change", clearMatch);
byId("unlock-matches").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = takeKey(byId("score-key"));
  if (!isKey(key)) return showProblem(KEY_RULE);
  scoreKey = key;
  explainPrompt();
});

// The box that shows each pod's match for a prompt.

const EXPLAIN_SECONDS = 90;
const EXCERPT_CHARACTERS = 32;
let latestQuestion = 0;

/** A score's body, from a whole request, a list of messages, one message, token ids, or else text. */
function detectBody(text) {
  const trimmed = text.trim();
  if (/^\d[\d\s,]*$/.test(trimmed)) return { token_ids: trimmed.match(/\d+/g).map(Number) };
  if (!/^(\{\s*"|\[\s*[{\d])/.test(trimmed)) return { prompt: text };
  let parsed;
  try {
    parsed = JSON.parse(trimmed);
  } catch (error) {
    throw new Error(`This starts as JSON, but is not: ${error.message}. Choose "Plain text" to send it as it is`);
  }
  if (Array.isArray(parsed)) return typeof parsed[0] === "number" ? { token_ids: parsed } : { messages: parsed };
  return "role" in parsed ? { messages: [parsed] } : parsed;
}

function promptBody() {
  const [text, form] = [byId("prompt").value, byId("form").value];
  if (!text) throw new Error("Paste a prompt first");
  const model = byId("model").value || undefined;
  if (form === "auto") return { model, ...detectBody(text) };
  return form === "text" ? { model, prompt: text } : { model, messages: [{ role: form, content: text }] };
}

function excerpt(row) {
  if (!row.text_before && !row.text_after) return null;
  const shown = (characters) => characters.join("").replaceAll("\n", "↵");
  const before = shown([...(row.text_before ?? "")].slice(-EXCERPT_CHARACTERS));
  const after = shown([...(row.text_after ?? "")].slice(0, EXCERPT_CHARACTERS));
  return element("div", "excerpt", element("mark", "", before), after);
}

function matchItem(row, numTokens, showsRank) {
  const amount = element("span", "amount", element("b", "", counted(row.cached_tokens, "token")), element("span", "muted", ` · score ${row.score.toFixed(2)}`));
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

function showAnswer(lines, items = []) {
  byId("verdict").replaceChildren(...lines);
  byId("matches").replaceChildren(...items);
  byId("matches").hidden = !items.length;
}

function showExplanation({ prompt_tokens: numTokens, pods, warnings }) {
  const size = numTokens === null ? "Not tokenized" : counted(numTokens, "token");
  const holders = pods.filter((row) => row.cached_tokens).length;
  const cut = pods.length > MOST_ROWS && ` The best ${MOST_ROWS} are shown.`;
  const ranked = new Set(pods.filter((row) => row.dp_rank).map((row) => row.pod));
  showAnswer(
    [
      element("p", "muted", `${size}, with a match on ${whole(holders)} of ${counted(pods.length, "pod")}.`, cut),
      ...warnings.map(({ code, message }) => element("p", "small", element("span", "pill warning", code), ` ${message}`)),
    ],
    pods.slice(0, MOST_ROWS).map((row) => matchItem(row, numTokens, ranked.has(row.pod))),
  );
}

async function explainPrompt() {
  const question = ++latestQuestion;
  showAnswer([element("p", "muted", "Matching…")]);
  try {
    const explanation = await ask("v1/explain", EXPLAIN_SECONDS, promptBody());
    if (question === latestQuestion) showExplanation(explanation);
  } catch (error) {
    if (question === latestQuestion) showAnswer([element("p", "problem", `${error.message}.`)]);
  }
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

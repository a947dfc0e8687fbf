// Telling what was pasted into the prompt box, and making a score's body of it.

const BOM = "\uFEFF";
const STARTS_AS_JSON = /^\s*(\{\s*(["']|\}|$)|\[\s*([{["\]]|-?\d))/;
const STRING_OR_TRAILING_COMMA = /("[^"\\]*(?:\\.[^"\\]*)*")|,(?=\s*([\]}]|$))/gs;

/** Returns `{form, body, hasModel}`. The body holds the text itself, since parsing changes numbers and the order of keys. */
function readValue(json) {
  const value = JSON.parse(json);
  if (typeof value !== "object" || !value) throw new Error("Its body is no JSON object");
  if (!Array.isArray(value)) return "role" in value ? { form: "one message", body: `{"messages":[${json}]}` } : { form: "a request", body: json, hasModel: "model" in value };
  if (!value.length) throw new Error("The list is empty, so there is nothing to match");
  if (typeof value[0] === "number") return { form: "token ids", body: `{"token_ids":${json}}` };
  if (typeof value[0] === "string" || Array.isArray(value[0])) return { form: "a list of prompts", body: `{"prompt":${json}}` };
  return { form: "a list of messages", body: `{"messages":${json}}` };
}

function readJson(text, wrapping, ignored) {
  const strict = text.replace(STRING_OR_TRAILING_COMMA, "$1");
  if (strict !== text) ignored = [...ignored, "a trailing comma"];
  // A lone surrogate can only be sent as an escape.
  const { form, ...reading } = readValue(strict.replace(/\p{Surrogate}/gu, (half) => JSON.stringify(half).slice(1, -1)));
  return { form: `${form} in ${wrapping}${ignored.length ? `, ignoring ${ignored.join(" and ")}` : ""}`, ...reading };
}

/** What is within a shell's quotes, a JSON string or Markdown's backticks, or else "". */
function unquoted(text) {
  const fenced = text.match(/^```\w*([^]*)```$/) ?? text.match(/^`([^]*)`$/);
  if (fenced) return fenced[1];
  if (/^'[^]*'$/.test(text)) return text.slice(1, -1).replace(/'\\''|'"'"'/g, "'");
  if (!/^"[^]*"$/.test(text)) return "";
  try {
    return JSON.parse(text);
  } catch {
    return text.slice(1, -1);
  }
}

/** Returns `{form, body, hasModel, api}`, where `form` says in words how the text was read. An error says so too. */
function detectForm(text) {
  const trimmed = text.trim();
  const ignored = text.startsWith(BOM) ? ["a byte order mark"] : [];
  const inner = unquoted(trimmed).trim();
  const readAs = (wrapping, find) => {
    try {
      const { json, api } = find();
      return { ...readJson(json, wrapping, ignored), api };
    } catch (error) {
      throw new Error(`Read as ${wrapping}. ${error.message}. Choose "Plain text" to send it as it is`);
    }
  };
  const line = [trimmed, inner].find(isCurlLine);
  if (line) return readAs("a curl line", () => readCurlLine(line));
  if (STARTS_AS_JSON.test(trimmed)) return readAs("JSON", () => ({ json: trimmed }));
  if (STARTS_AS_JSON.test(inner)) return readAs("quoted JSON", () => ({ json: inner }));
  if (/^\d[\d\s,]*$/.test(trimmed)) return { form: "token ids", body: `{"token_ids":[${trimmed.match(/\d+/g).map(BigInt)}]}` };
  const form = `plain text${inner && ", with its quotes"}${ignored.length ? `, ignoring ${ignored[0]}` : ""}`;
  return { form, body: JSON.stringify({ prompt: text.slice(ignored.length) }) };
}

/** `choice` is that of the menu beside the box. */
function readPrompt(text, choice) {
  if (choice === "auto") return detectForm(text);
  if (choice === "text") return { form: "plain text", body: JSON.stringify({ prompt: text }) };
  return { form: `a ${choice} message`, body: JSON.stringify({ messages: [{ role: choice, content: text }] }) };
}

/** A reading's body, with this model unless it names its own. */
function withModel({ body, hasModel }, model) {
  if (hasModel || !model) return body;
  const rest = body.trim().slice(1).trim();
  return `{"model":${JSON.stringify(model)}${rest === "}" ? "" : ","}${rest}`;
}

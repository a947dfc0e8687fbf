// Telling what was pasted into the prompt box, and making a score's body of it.

const BOM = "\uFEFF";
const STARTS_AS_JSON = /^\s*(\{\s*(["']|\}|$)|\[\s*([{["\]]|-?\d))/;
const STRING_OR_TRAILING_COMMA = /("[^"\\]*(?:\\.[^"\\]*)*")|,(?=\s*([\]}]|$))/gs;

/** Returns `{form, body}`. */
function readValue(value) {
  if (!Array.isArray(value)) return "role" in value ? { form: "one message", body: { messages: [value] } } : { form: "a request", body: value };
  if (!value.length) throw new Error("The list is empty, so there is nothing to match");
  if (typeof value[0] === "number") return { form: "token ids", body: { token_ids: value } };
  if (typeof value[0] === "string" || Array.isArray(value[0])) return { form: "a list of prompts", body: { prompt: value } };
  return { form: "a list of messages", body: { messages: value } };
}

function readJson(text, wrapping, ignored) {
  const strict = text.replace(STRING_OR_TRAILING_COMMA, "$1");
  if (strict !== text) ignored = [...ignored, "a trailing comma"];
  const value = JSON.parse(strict);
  if (typeof value !== "object" || !value) throw new Error("Its body is no JSON object");
  const { form, body } = readValue(value);
  return { form: `${form} in ${wrapping}${ignored.length ? `, ignoring ${ignored.join(" and ")}` : ""}`, body };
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

/** Returns `{form, body, api}`, where `form` says in words how the text was read. An error says so too. */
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
  if (/^\d[\d\s,]*$/.test(trimmed)) return { form: "token ids", body: { token_ids: trimmed.match(/\d+/g).map(Number) } };
  const form = `plain text${inner && ", with its quotes"}${ignored.length ? `, ignoring ${ignored[0]}` : ""}`;
  return { form, body: { prompt: text.slice(ignored.length) } };
}

/** `choice` is that of the menu beside the box. */
function readPrompt(text, choice) {
  if (choice === "auto") return detectForm(text);
  if (choice === "text") return { form: "plain text", body: { prompt: text } };
  return { form: `a ${choice} message`, body: { messages: [{ role: choice, content: text }] } };
}

// Reading a pasted curl line as a shell would, to find its body and its URL.

const SHELL_PIECE = /(?<gap>\s+)|(?<end>[|;&>])|\\\r?\n|\\(?<escaped>.)|'(?<single>[^']*)'|\$'(?<ansi>[^'\\]*(?:\\.[^'\\]*)*)'|"(?<double>[^"\\]*(?:\\.[^"\\]*)*)"|(?<open>['"])|(?<bare>[^\s|;&>\\'"$]+|.)/gsy;
const ANSI_ESCAPES = { n: "\n", r: "\r", t: "\t" };
const DATA_FLAG = /^(?:--(?:data(?:-raw|-binary|-ascii)?|json)(?:=|$)|-[sSiLkvfN]*d)/;
const HERE_DOCUMENT = /<<-?\s*(['"]?)(\w+)\1[^\n]*\n([^]*)\n\s*\2$/;
const APIS = { "chat/completions": "chat", chat_completions: "chat", completions: "completions", responses: "responses", messages: "messages", embeddings: "embeddings" };

const isCurlLine = (text) => /^(\$\s+)?curl(\.exe)?\s+(\\\s+)?['"]?(-|\$|[\w.-]+([:/]|['"]?\s+[-\\]\S)|\[[\da-f:]+\])/.test(text);
/** Whether a shell would put a variable's value or a command's output in this text. */
const expands = (text) => /\$[\w{(]|`/.test(text.replace(/\\./gs, ""));
const unescaped = (text, characters) => text.replace(/\\\r?\n|\\(.)/gs, (all, next = "") => (characters.includes(next) ? next : all));

function ansiText(text) {
  return text.replace(/\\(u[\da-f]{4}|x[\da-f]{2}|.)/gis, (_, code) =>
    code.length > 1 ? String.fromCharCode(parseInt(code.slice(1), 16)) : (ANSI_ESCAPES[code] ?? code),
  );
}

/** The words of the first command, each as `{text, expands}`. */
function shellWords(line) {
  const words = [{ text: "", expands: false }];
  for (const { groups, index } of line.matchAll(SHELL_PIECE)) {
    const { gap, end, escaped, single, ansi, double, open, bare } = groups;
    if (open) throw new Error("A quote in it is never closed");
    if (end) break;
    if (gap) words.push({ text: "", expands: false });
    const word = words.at(-1);
    word.text += escaped ?? single ?? bare ?? (ansi && ansiText(ansi)) ?? unescaped(double ?? "", '$`"\\');
    word.expands ||= expands(double ?? (bare ? line.slice(index, index + bare.length + 1) : ""));
  }
  return words.filter((word) => word.text);
}

/** The kind of request that a URL of an engine's, or of ours, is for. */
function apiOf(url) {
  const ending = Object.keys(APIS).find((each) => new RegExp(`[/_]${each}/?(\\?|$)`).test(url));
  return url.match(/[?&]api=(\w+)/)?.[1] ?? APIS[ending];
}

/** Returns `{json, api}`, and throws if the line does not hold exactly one whole body. */
function readCurlLine(line) {
  const here = line.match(HERE_DOCUMENT);
  const words = shellWords(here ? line.slice(0, here.index) : line);
  const bodies = [];
  let api;
  while (words.length) {
    const word = words.shift();
    if (!DATA_FLAG.test(word.text)) {
      api ??= apiOf(word.text);
      continue;
    }
    const text = word.text.replace(DATA_FLAG, "");
    bodies.push(text ? { ...word, text } : (words.shift() ?? { text }));
  }
  if (bodies.length !== 1) throw new Error(bodies.length ? "It has several bodies" : "It has no body after -d or --json");
  let [body] = bodies;
  if (here && body.text === "@-") body = here[1] ? { text: here[3] } : { text: unescaped(here[3], "$`\\"), expands: expands(here[3]) };
  if (body.text.startsWith("@")) throw new Error(`Its body is in ${body.text}, so paste that instead`);
  if (body.expands) throw new Error("Its body has a shell variable or command, so paste the value instead");
  return { json: body.text, api };
}

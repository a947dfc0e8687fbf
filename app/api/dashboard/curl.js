// Reading a pasted curl line as a shell would, to find its body and its URL.

const SHELL_PIECE = /(?<gap>\s+)|(?<end>[|;&>])|\\\r?\n|\\(?<escaped>.[\udc00-\udfff]?)|'(?<single>[^']*)'|\$'(?<ansi>[^'\\]*(?:\\.[^'\\]*)*)'|\$?"(?<double>[^"\\]*(?:\\.[^"\\]*)*)"|(?<open>['"])|(?<bare>[^\s|;&>\\'"$]+|.)/gsy;
const ANSI_ESCAPE = /\\(?:([0-7]{1,3})|x\{([\da-fA-F]*)\}?|x([\da-fA-F]{1,2})|(u[\da-fA-F]{1,4}|U[\da-fA-F]{1,8})|c(\\\\?|.)|(.))/gs;
const ANSI_CHARACTERS = { a: "\x07", b: "\b", e: "\x1b", E: "\x1b", f: "\f", n: "\n", r: "\r", t: "\t", v: "\v", "\\": "\\", "'": "'", '"': '"', "?": "?" };
/** An option that takes a value: its name, and the value if that is in the same word. */
const OPTION = /^(?:(--[^=]+)(?:=|$)|-[^-]*?([AbcCdDeEFHKmoPQrtTuUwxXyYz]))(.*)/s;
/** Long options that take no value. Any other is held to take one. */
const SWITCH = /^--(no-.*|silent|show-(error|headers)|verbose|include|(proxy-)?(insecure|anyauth|basic|digest|negotiate|ntlm)|location(-trusted)?|compressed|fail(-.*)?|globoff|get|raw|http[\d.]+(-.*)?|ipv[46]|tlsv[\d.]+|ssl(-.*)?|tcp-.*|post30\d|netrc(-optional)?|path-as-is|progress-bar|proxytunnel|remote-.*|retry-(all-errors|connrefused)|create-dirs|trace-time|disable)$/;
const DATA_OPTION = /^(d|--data(-raw|-binary|-ascii)?|--json)$/;
const HERE_DOCUMENT = /<<-?\s*(['"]?)(\w+)\1[^\n]*\n([^]*)\n\s*\2$/;
const APIS = { "chat/completions": "chat", chat_completions: "chat", completions: "completions", responses: "responses", messages: "messages", embeddings: "embeddings" };

const isCurlLine = (text) => /^(\$\s+)?curl(\.exe)?\s+(\\\s+)?['"]?(-|\$|[\w.-]+([:/]|['"]?\s+[-\\]\S)|\[[\da-f:]+\])/.test(text);
/** Whether a shell would put a variable's value or a command's output in this text. */
const expands = (text) => /\$[\w{(]|`/.test(text.replace(/\\./gs, ""));
const unescaped = (text, characters) => text.replace(/\\\r?\n|\\(.)/gs, (all, next = "") => (characters.includes(next) ? next : all));

// A shell's words are bytes. Here they are strings with one character for each byte.
const toBytes = (text) => text.replace(/[^\0-\x7f]/gu, (each) => String.fromCharCode(...new TextEncoder().encode(each)));
const toText = (bytes) => new TextDecoder("utf-8", { fatal: true }).decode(Uint8Array.from(bytes, (byte) => byte.charCodeAt()));

/** What bash makes of `$'…'`, which ends at a zero byte. */
function ansiBytes(text) {
  const bytes = toBytes(text).replace(ANSI_ESCAPE, (all, octal, braced, hex, unicode, control, other) => {
    if (other) return ANSI_CHARACTERS[other] ?? all;
    if (control) return String.fromCharCode(control === "?" ? 127 : control.charCodeAt() & 31);
    if (!unicode) return String.fromCharCode((octal ? parseInt(octal, 8) : parseInt((hex ?? braced).slice(-2), 16)) & 255);
    const point = parseInt(unicode.slice(1), 16);
    // For a number that is no character, bash too writes bytes that are not UTF-8.
    return point > 0x10ffff || (point >= 0xd800 && point <= 0xdfff) ? "\xff" : toBytes(String.fromCodePoint(point));
  });
  return bytes.split("\0", 1)[0];
}

/** The words of the first command, each as `{bytes, expands}`. */
function shellWords(line) {
  const words = [{}];
  for (const { groups, index } of line.matchAll(SHELL_PIECE)) {
    const { gap, end, escaped, single, ansi, double, open, bare } = groups;
    if (open) throw new Error("A quote in it is never closed");
    if (end) break;
    if (gap) words.push({});
    const text = escaped ?? single ?? bare ?? ansi ?? (double && unescaped(double, '$`"\\'));
    if (text === undefined) continue;
    const word = words.at(-1);
    word.bytes = (word.bytes ?? "") + (ansi ? ansiBytes(text) : toBytes(text));
    word.expands ||= expands(double ?? (bare ? line.slice(index, index + bare.length + 1) : ""));
  }
  return words.filter((word) => "bytes" in word);
}

/** Returns `{bodies, urls}` from the words after `curl`. */
function readArguments(words) {
  const [bodies, urls] = [[], []];
  while (words.length) {
    const word = words.shift();
    const [, long, short, attached] = word.bytes.match(OPTION) ?? [];
    const name = long ?? short;
    if (!word.bytes.startsWith("-")) urls.push(word.bytes);
    if (!name || SWITCH.test(name)) continue;
    const value = attached ? { ...word, bytes: attached } : (words.shift() ?? { bytes: "" });
    if (DATA_OPTION.test(name)) bodies.push(value);
    if (name === "--url") urls.push(value.bytes);
  }
  return { bodies, urls };
}

/** The kind of request that a URL of an engine's, or of ours, is for. */
function apiOf(url) {
  const ending = Object.keys(APIS).find((each) => new RegExp(`^[^?]*[/_]${each}/?(\\?|$)`).test(url));
  return url.match(/[?&]api=(\w+)/)?.[1] ?? APIS[ending];
}

/** Returns `{json, api}`, and throws if the line does not hold exactly one whole body. */
function readCurlLine(line) {
  const here = line.match(HERE_DOCUMENT);
  const words = shellWords(here ? line.slice(0, here.index) : line);
  const { bodies, urls } = readArguments(words.slice(line.startsWith("$") ? 2 : 1));
  if (bodies.length !== 1) throw new Error(bodies.length ? "It has several bodies" : "It has no body after -d or --json");
  if (!urls.length) throw new Error("It has no URL that is sure not to be an option's value, so put the URL first");
  let body = { ...bodies[0], text: toText(bodies[0].bytes) };
  if (here && body.text === "@-") body = here[1] ? { text: here[3] } : { text: unescaped(here[3], "$`\\"), expands: expands(here[3]) };
  if (body.text.startsWith("@")) throw new Error(`Its body is in ${body.text}, so paste that instead`);
  if (body.expands) throw new Error("Its body has a shell variable or command, so paste the value instead");
  return { json: body.text, api: urls.map(apiOf).find(Boolean) };
}

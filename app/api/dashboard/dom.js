// Building elements. Names and prompts only ever become text nodes.

const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const whole = (number) => number.toLocaleString("en-US");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${Math.round(100 * share)}%`;
const SHORT = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const short = (number) => SHORT.format(number);

const STATE_TONES = { live: "good", unknown: "", partial: "warning", down: "error" };

/** Children that are null, false or empty are left out. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

/** Leaves equal content alone, so that a selection survives and a screen reader is not told twice. */
function fill(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((child, i) => {
    if (!old[i]) parent.append(child);
    else if (!old[i].isEqualNode(child)) old[i].replaceWith(child);
  });
  old.slice(children.length).forEach((child) => child.remove());
}

const setText = (parent, text) => fill(parent, [document.createTextNode(text)]);
const statePill = (state) => element("span", `pill ${STATE_TONES[state] ?? ""}`, state);
const tierClass = (tier) => (tier === "gpu" || tier === "cpu" ? `tier-${tier}` : "tier-other");

/** `counts` is by tier, and `full` the count that fills the bar. */
function tierBar(counts, full) {
  const pieces = Object.entries(counts).map(([tier, count]) => {
    const piece = element("span", tierClass(tier));
    piece.style.width = `${(100 * count) / (full || 1)}%`;
    return piece;
  });
  return element("div", "bar", ...pieces);
}

function tierLegend(counts) {
  const entries = Object.entries(counts).map(([tier, count]) =>
    element("span", "", element("i", `key ${tierClass(tier)}`), `${tier} ${whole(count)}`),
  );
  return element("span", "tiers", ...entries);
}

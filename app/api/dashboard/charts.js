// Lines over time. A value of null is a hole in the line, never a zero.

const CHART_SPANS = [30, 60, 120, 300, 600];

function svgElement(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

/** The first of 1, 2, 5, 10, 20, … (or their tenths) that is no less than the value. */
function roundAbove(value) {
  if (!value) return 1;
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 5, 10, 20].find((step) => step * unit >= value);
}

function unbrokenRuns(points) {
  const runs = [[]];
  for (const point of points) {
    if (point.value === null) runs.push([]);
    else runs.at(-1).push(point);
  }
  return runs.filter((run) => run.length);
}

/** Each line is a list of `{age, value}`, oldest first, with ages in seconds. */
function drawChart(card, lines, format, fixedTop) {
  const span = CHART_SPANS.find((seconds) => seconds >= (lines[0][0]?.age ?? 0)) ?? CHART_SPANS.at(-1);
  const values = lines.flat().map((point) => point.value).filter((value) => value !== null);
  const top = fixedTop ?? roundAbove(Math.max(0, ...values));
  const x = (point) => (100 - (100 * point.age) / span).toFixed(2);
  const y = (point) => (98 - (96 * point.value) / top).toFixed(2);
  const range = values.length ? `from ${format(Math.min(...values))} to ${format(Math.max(...values))}` : "no data";
  const svg = svgElement("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": range });
  lines.forEach((line, i) => {
    for (const run of unbrokenRuns(line)) {
      const path = `M${run.map((point) => `${x(point)} ${y(point)}`).join("L")}h0`;
      if (i === 0) svg.append(svgElement("path", { class: "area line-0", d: `${path}V100H${x(run[0])}Z` }));
      svg.append(svgElement("path", { class: `line line-${i}`, d: path }));
    }
  });
  const start = span < 60 ? `${span} s ago` : `${span / 60} min ago`;
  fill(card.querySelector(".chart"), [
    element("div", "top", values.length ? format(top) : "no data"),
    svg,
    element("div", "times", element("span", "", start), element("span", "", "now")),
  ]);
  const latest = lines[0].at(-1)?.value ?? null;
  setText(card.querySelector(".figure b"), latest === null ? "–" : format(latest));
}

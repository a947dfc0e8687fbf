// The doctor's findings, each with its cure.

/** Flags are set apart, so that no line ends within one. */
function withFlags(text) {
  return text.split(/(?<=^|\s)(--[a-z][a-z-]{0,30})/).map((piece, i) => (i % 2 ? element("code", "", piece) : piece));
}

function findingItem(finding) {
  const more = finding.count - finding.names.length;
  return element(
    "li",
    finding.severity,
    element("span", "pill", `${finding.severity}: ${finding.code}`),
    element("h3", "", finding.message),
    finding.count > 0 && element("p", "name", finding.names.join(", "), more > 0 && ` and ${whole(more)} more`),
    element("p", "muted", ...withFlags(finding.cure)),
  );
}

function showFindings(findings) {
  const healthy = element("p", "", element("b", "", "Doctor"), element("span", "muted", " finds nothing wrong."));
  fill(byId("doctor"), [findings.length ? element("ul", "", ...findings.map(findingItem)) : healthy]);
}

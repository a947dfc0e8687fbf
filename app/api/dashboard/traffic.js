// Rates, from the differences between overviews. The history begins when the page is opened.

const UNKNOWN = { events: null, hits: null, scores: null, median: null, p99: null };
const samples = [];
let lastOverview = null;

const streamName = (pod) => `${pod.dp_rank} ${pod.pod}`;
const duration = (seconds) => (seconds < 1 ? `${short(+(1000 * seconds).toPrecision(2))} ms` : `${short(seconds)} s`);

/** Interpolated within its bucket, as Prometheus does. */
function quantile(share, bounds, counts) {
  let wanted = share * sum(counts);
  if (!wanted) return null;
  for (const [i, upper] of bounds.entries()) {
    const lower = bounds[i - 1] ?? 0;
    if (counts[i] >= wanted) return lower + ((upper - lower) * wanted) / counts[i];
    wanted -= counts[i];
  }
  return bounds.at(-1);
}

/** By stream. One that is new, or was forgotten and came back, has no rate yet. */
function eventRates(before, after, seconds) {
  const counts = new Map((before.pods ?? []).map((pod) => [streamName(pod), pod.messages]));
  const rates = (after.pods ?? []).map((pod) => [streamName(pod), (pod.messages - counts.get(streamName(pod))) / seconds]);
  return new Map(rates.filter(([, rate]) => rate >= 0));
}

function scoreFigures(before, after, seconds) {
  const counts = after.latency_counts.map((count, i) => count - before.latency_counts[i]);
  const tokens = after.prompt_tokens - before.prompt_tokens;
  return {
    hits: tokens ? (after.cached_tokens - before.cached_tokens) / tokens : null,
    scores: sum(counts) / seconds,
    median: quantile(0.5, after.latency_bounds, counts),
    p99: quantile(0.99, after.latency_bounds, counts),
  };
}

/** `overview` is null if the service did not answer. Returns each stream's event rate. */
function showTraffic(overview) {
  const [before, now] = [lastOverview, performance.now() / 1000];
  const sample = { ...UNKNOWN, time: now };
  let rates = new Map();
  if (before?.pods && overview?.pods && before.started === overview.started) {
    const seconds = overview.uptime_seconds - before.uptime_seconds;
    rates = eventRates(before, overview, seconds);
    Object.assign(sample, scoreFigures(before.totals, overview.totals, seconds), { events: sum([...rates.values()]) });
  }
  lastOverview = overview;
  samples.push(sample);
  while (now - samples[0].time > CHART_SPANS.at(-1)) samples.shift();

  const line = (name) => samples.map((each) => ({ age: now - each.time, value: each[name] }));
  drawChart(byId("events"), [line("events")], short);
  drawChart(byId("hits"), [line("hits")], percent, 1);
  drawChart(byId("scores"), [line("scores")], short);
  drawChart(byId("latency"), [line("median"), line("p99")], duration);
  return rates;
}

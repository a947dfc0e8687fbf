// The figures of the last minute, and their history, which begins when the page is opened.

const UNKNOWN = { events: null, hits: null, scores: null, median: null, p99: null };
const samples = [];
const RATE_SECONDS = 60;
/** The last minute's overviews, oldest first, each as `{started, seconds, messages}`. */
let readings = [];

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

/** By stream, since its oldest reading. One that is new, or was forgotten and came back, has no rate yet. */
function eventRates({ started, uptime_seconds: seconds, pods }) {
  const messages = new Map(pods.map((pod) => [streamName(pod), pod.messages]));
  readings = readings.filter((each) => each.started === started && seconds - each.seconds <= RATE_SECONDS);
  const rates = new Map();
  for (const [name, count] of messages) {
    const since = readings[readings.findLastIndex((each) => !(each.messages.get(name) <= count)) + 1];
    if (since) rates.set(name, (count - since.messages.get(name)) / (seconds - since.seconds));
  }
  readings.push({ started, seconds, messages });
  return rates;
}

function scoreFigures({ recent, recent_seconds: seconds }) {
  return {
    hits: recent.prompt_tokens ? recent.cached_tokens / recent.prompt_tokens : null,
    scores: sum(recent.latency_counts) / seconds,
    median: quantile(0.5, recent.latency_bounds, recent.latency_counts),
    p99: quantile(0.99, recent.latency_bounds, recent.latency_counts),
  };
}

/** `overview` is null if the service did not answer. Returns each stream's event rate. */
function showTraffic(overview) {
  const now = performance.now() / 1000;
  const sample = { ...UNKNOWN, time: now };
  let rates = new Map();
  if (overview?.pods) {
    rates = eventRates(overview);
    Object.assign(sample, scoreFigures(overview), { events: readings.length > 1 ? sum([...rates.values()]) : null });
  }
  samples.push(sample);
  while (now - samples[0].time > CHART_SPANS.at(-1)) samples.shift();

  const line = (name) => samples.map((each) => ({ age: now - each.time, value: each[name] }));
  drawChart(byId("events"), [line("events")], short);
  drawChart(byId("hits"), [line("hits")], percent, 1);
  drawChart(byId("scores"), [line("scores")], short);
  drawChart(byId("latency"), [line("median"), line("p99")], duration);
  return rates;
}

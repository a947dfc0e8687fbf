// The replicas of a shared store.

function replicaRow(replica, streams) {
  return element(
    "tr",
    "",
    element("td", "name", replica.name),
    element("td", "", replica.role),
    element("td", replica.version ? "" : "muted", replica.version ?? "an older release"),
    element("td", "number", replica.role === "score" ? "–" : whole(streams.get(replica.name) ?? 0)),
  );
}

function showReplicas(replicas, pods) {
  byId("replicas").hidden = !replicas?.length;
  if (!replicas?.length) return;
  const streams = new Map();
  for (const { writer } of pods ?? []) streams.set(writer, (streams.get(writer) ?? 0) + 1);
  setText(byId("replica-count"), `${whole(replicas.length)} on this store`);
  fill(byId("replica-rows"), replicas.map((replica) => replicaRow(replica, streams)));
}

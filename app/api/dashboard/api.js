// Asking the service. Paths are relative, so that the page works behind a proxy with a prefix.

const KEY_ITEM = "kvindex-api-key";

/** `status` is 0 if no answer came. */
class ServiceError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

const apiKey = {
  value: "",
  load() {
    try {
      this.value = sessionStorage.getItem(KEY_ITEM) ?? "";
    } catch {
      // Where storage is forbidden, the key lasts until the page is reloaded.
    }
  },
  save(value) {
    this.value = value;
    try {
      sessionStorage.setItem(KEY_ITEM, value);
    } catch {
      // As above.
    }
  },
};

const notOurs = (response) => `Something else answered, with status ${response.status}`;

/** Returns the response if it is a success, and otherwise throws a ServiceError. `body` is JSON text. */
async function send(path, seconds, body, key = apiKey.value) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const post = body && { method: "POST", body };
  if (post) headers["Content-Type"] = "application/json";
  let response;
  try {
    response = await fetch(path, { headers, cache: "no-store", signal: AbortSignal.timeout(1000 * seconds), ...post });
  } catch {
    throw new ServiceError(0, "kvindex does not answer");
  }
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new ServiceError(response.status, reply?.error?.message ?? notOurs(response));
}

async function ask(...request) {
  const response = await send(...request);
  const reply = await response.json().catch(() => null);
  if (!reply) throw new ServiceError(response.status, notOurs(response));
  return reply;
}

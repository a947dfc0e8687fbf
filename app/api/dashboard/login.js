// The form that asks for the service's key.

const KEY_RULE = "A key holds only printable ASCII characters, and no spaces.";
const isKey = (text) => /^[!-~]+$/.test(text);

/** Empties a field, and returns the key that was typed there. */
function takeKey(field) {
  const key = field.value.trim();
  field.value = "";
  return key;
}

/** The service names a key of the wrong kind by its flag, at the start of its message. */
const isWrongKind = (refusal) => refusal.message.startsWith("--");
/** A service that has no keys refuses a page for its origin or its host name, which no key cures. */
const isKeyless = (refusal) => /^(without --api-key|the host name)/.test(refusal.message);

/** Resolves once a key has been typed. `refusal` is the 401 that the last one got. */
function askForKey(refusal) {
  const problem = isWrongKind(refusal) ? `${refusal.message.replace("route", "page")}.` : "That is not the key.";
  setText(byId("login-error"), apiKey.value ? problem : "");
  apiKey.save("");
  byId("login").hidden = false;
  byId("key").focus();
  return new Promise((resolve) => {
    byId("login").onsubmit = (event) => {
      event.preventDefault();
      const key = takeKey(byId("key"));
      if (!isKey(key)) return setText(byId("login-error"), KEY_RULE);
      apiKey.save(key);
      resolve();
    };
  });
}

// Swagger UI. Its files are behind the key, which a tag cannot send, so they are fetched here.

const LOAD_SECONDS = 60;
const KEY_STAND_IN = "KEY";

async function loadFile(name, tag, urlAttribute, attributes = {}) {
  const file = await (await send(`docs/files/${name}`, LOAD_SECONDS)).blob();
  const made = Object.assign(element(tag), attributes, { [urlAttribute]: URL.createObjectURL(file) });
  await new Promise((resolve, reject) => {
    made.onload = resolve;
    made.onerror = () => reject(new Error(`${name} could not be loaded`));
    document.head.append(made);
  });
}

/** Swagger UI prints each request as a curl line, so it knows only a stand-in for the key. */
function withRealKey(request) {
  if (request.headers.Authorization === `Bearer ${KEY_STAND_IN}`) request.headers.Authorization = `Bearer ${apiKey.value}`;
  return request;
}

async function readDescription() {
  for (;;) {
    try {
      return await ask("openapi.json", LOAD_SECONDS);
    } catch (error) {
      if (error.status !== 401) throw error;
      await askForKey(error);
    }
  }
}

async function showDocs() {
  const description = await readDescription();
  await Promise.all([loadFile("swagger-ui.css", "link", "href", { rel: "stylesheet" }), loadFile("swagger-ui-bundle.js", "script", "src")]);
  byId("login").hidden = true;
  document.querySelector("style").remove();
  const swagger = SwaggerUIBundle({
    dom_id: "#swagger",
    spec: { ...description, servers: [{ url: new URL(".", location).href.slice(0, -1) }] },
    deepLinking: true,
    defaultModelsExpandDepth: 0,
    displayOperationId: true,
    showMutatedRequest: false,
    requestInterceptor: withRealKey,
    onComplete: () => apiKey.value && swagger.preauthorizeApiKey("key", KEY_STAND_IN),
  });
}

apiKey.load();
showDocs().catch((error) => {
  setText(byId("banner"), `${error.message}. Reload the page to try again.`);
  byId("banner").hidden = false;
});

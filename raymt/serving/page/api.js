// Calls to the server's LibreTranslate API. URLs are relative, so the page works under any prefix.

export const getSettings = () => call("frontend/settings");
export const getLanguages = () => call("languages");

export function translateText(fields, signal) {
  const headers = { "Content-Type": "application/json" };
  return call("translate", { method: "POST", headers, body: JSON.stringify(fields), signal });
}

/** Upload a file, and return its translation as a blob, which outlasts the server's link. */
export async function translateFile(fields, signal) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  const { translatedFileUrl: url } = await call("translate_file", { method: "POST", body, signal });
  // Behind a proxy, the server may not know the scheme, host and prefix that the browser uses.
  const response = await request(url.slice(url.lastIndexOf("download_file/")), { signal });
  return response.blob();
}

/** Return the answer's JSON, or throw an error whose message is fit to show. */
async function call(path, options) {
  const response = await request(path, options);
  return response.json().catch(() => {
    throw new Error(explain(response.status));
  });
}

/** Return a successful response, or throw an error whose message is fit to show. */
async function request(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server cannot be reached. Check that it is running, and your connection.");
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null); // a proxy's errors are not JSON
  throw new Error(typeof answer?.error === "string" ? answer.error : explain(response.status));
}

function explain(status) {
  if (status === 413) return "That is more than the server accepts. Send it in smaller parts.";
  if (status === 429 || status === 503) return "The server is busy. Try again in a moment.";
  return `The server gave no usable answer (HTTP ${status}). If that lasts, look at its log.`;
}

// The page's behaviour. Whatever a user or the server wrote is shown through textContent only.

import { getLanguages, getSettings, translateFile, translateText } from "./api.js";

const AUTO = "auto";
const TYPING_PAUSE = 250; // milliseconds without a key before the text is sent
const SLOW_REQUEST_MS = 3000; // after which the page says that it is waiting
const STORAGE_KEY = `raymt:${location.pathname}`;

const $ = (id) => document.getElementById(id);
const [source, target, text, translation] = ["source", "target", "text", "translation"].map($);

let settings;
let languages = new Map(); // the entries of /languages, by code
let detected = null; // the text's language, while the source is AUTO
let targetIsGuess = true; // until the user picks a target, or swaps
let isSwapPending = false; // Swap was pressed while the translation was out of date
let swappedInText = null; // the last translation that Swap put in the text area
let drafts = []; // the typed texts that were replaced, with their languages; the newest is last
let pendingFile = null; // the last upload, until its translation has arrived
const slowRequests = new Set();

/** Return a function that abandons the request before, and gives the signal for the next. */
function latestOnly() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return controller.signal;
  };
}
const nextText = latestOnly();
const nextFile = latestOnly();

// Languages

const sourceCode = () => (source.value === AUTO ? detected : source.value);
const nameOf = (code) => languages.get(code)?.name ?? code;
const targetsOf = (code) => (languages.get(code)?.targets ?? []).filter((other) => other !== code);
const allTargets = () => [...new Set([...languages.keys()].flatMap(targetsOf))];

/** Fill a picker, and select the first preferred code that it has. */
function fill(picker, codes, preferred) {
  const label = (code) => (code === AUTO ? "" : nameOf(code)); // AUTO sorts first
  const sorted = [...codes].sort((a, b) => label(a).localeCompare(label(b)));
  picker.replaceChildren(...sorted.map((code) => new Option(label(code), code)));
  picker.value = [...preferred, ...sorted].find((code) => codes.includes(code));
}

function fillTargets(...preferred) {
  const spoken = navigator.languages.map((tag) => tag.split("-")[0]);
  const codes = source.value === AUTO ? allTargets() : targetsOf(source.value);
  fill(target, codes, [...preferred, target.value, ...spoken, "en"]);
}

function setLanguages(entries) {
  languages = new Map(entries.map((entry) => [entry.code, entry]));
  const sources = [...languages.keys()].filter((code) => targetsOf(code).length);
  fill(source, [AUTO, ...sources], [source.value]);
  fillTargets();
  const directions = sources.flatMap(targetsOf).length;
  $("summary").textContent =
    `${languages.size} languages, ${directions} direction${directions === 1 ? "" : "s"} ·`;
  showDirection();
}

/** Offer any language that a new version of the model has brought. */
async function refreshLanguages() {
  const entries = await getLanguages().catch(() => null);
  if (!entries || JSON.stringify(entries) === JSON.stringify([...languages.values()])) return;
  setLanguages(entries);
  translate();
}

/** Move a guessed target off the language that the text is in. Return whether it moved. */
function leaveGuessedTarget(from) {
  if (!targetIsGuess || from !== target.value || !targetsOf(from).length) return false;
  targetIsGuess = false; // only once, or the picker would jump about while the user types
  fillTargets(...targetsOf(from));
  return true;
}

function swap() {
  isSwapPending = translation.ariaBusy === "true";
  if (isSwapPending) return; // `finish` swaps once the translation matches the text
  targetIsGuess = false;
  const from = sourceCode();
  if (isTyped()) drafts.push(getDraft());
  text.value = swappedInText = translation.textContent;
  source.value = target.value;
  fillTargets(from);
  changeDirection();
}

function changeDirection() {
  showTranslation("");
  translate();
  if (pendingFile) upload(pendingFile);
}

// Typed text

const isTyped = () => text.value.trim() !== "" && text.value !== swappedInText;
const getDraft = () => ({ text: text.value, source: source.value, target: target.value });

function selectDirection(draft) {
  source.value = draft.source;
  source.value ||= AUTO; // the model no longer has that language
  detected = null;
  fillTargets(draft.target);
}

/** Bring back the newest draft. Text that was typed since becomes the oldest one. */
function restoreDraft() {
  const draft = drafts.pop();
  if (isTyped()) drafts.unshift(getDraft());
  text.value = draft.text;
  selectDirection(draft);
  changeDirection();
  text.focus();
}

/** Store the text for a reload. Session storage ends with the tab, and the API key is left out. */
function saveState() {
  const state = { ...getDraft(), targetIsGuess, swappedInText, drafts };
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(state));
  } catch {
    // Storage is disabled or full.
  }
}

function loadState() {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  } catch {
    return null;
  }
}

// What the page shows

function show(id, message, holder = id) {
  if ($(holder).textContent !== message) $(holder).textContent = message;
  $(id).hidden = !message;
}

/** Show an error, with a button for `retry` if there is one. With no message, hide it. */
function showError(id, message = "", retry = null) {
  show(id, message, `${id}-text`);
  $(`${id}-retry`).hidden = !retry;
  $(`${id}-retry`).onclick = () => retry();
}

/** Await a request, and say so while it is slow. A long text has no timeout. */
async function awaitRequest(request) {
  const message = "Still waiting for the server. It may be busy, or it may have stopped answering.";
  const timer = setTimeout(() => {
    slowRequests.add(request);
    show("waiting", message);
  }, SLOW_REQUEST_MS);
  try {
    return await request;
  } finally {
    clearTimeout(timer);
    slowRequests.delete(request);
    if (!slowRequests.size) show("waiting", "");
  }
}

function showScript(element, code) {
  element.lang = code ?? "";
  element.dir = languages.has(code) ? (languages.get(code).rtl ? "rtl" : "ltr") : "auto";
}

function showDirection() {
  const [from, to] = [sourceCode(), target.value];
  source.options[0].text =
    source.value === AUTO && detected ? `${nameOf(detected)} (detected)` : "Detect language";
  const hasFailed = text.value.trim() && !translation.textContent && translation.ariaBusy !== "true";
  $("swap").disabled = hasFailed || !targetsOf(to).includes(from);
  $("restore").hidden = !drafts.length;
  showScript(text, source.value === AUTO ? null : from);
  showScript(translation, to);
  show("note", noteOn(from, to));
}

function noteOn(from, to) {
  if (from === to) return `This looks like ${nameOf(to)} already. Choose another language.`;
  if (!languages.get(from)?.zero_shot.includes(to)) return "";
  return (
    `${nameOf(from)} to ${nameOf(to)} is zero-shot: the model saw no real translations in ` +
    "this direction, so check the result with more care."
  );
}

function showTranslation(value) {
  translation.textContent = value;
  translation.ariaBusy = "false";
  $("copy").disabled = !value;
  $("copied").textContent = "";
}

/** Show the text's length, and return whether it is over the server's limit. */
function showCount() {
  const length = [...text.value].length; // in code points, as the server counts
  const limit = settings.charLimit > 0 ? [settings.charLimit] : [];
  $("count").textContent = [length, ...limit].map((n) => n.toLocaleString("en")).join(" / ");
  return $("count").classList.toggle("over", limit.length > 0 && length > settings.charLimit);
}

// Translating

/** Return the fields that every request has. Throw if it needs a key that has not been given. */
function commonFields() {
  const fields = { source: source.value, target: target.value };
  if (!settings.keyRequired) return fields;
  const key = $("key").value.trim();
  if (!key) throw new Error("This server needs an API key. Enter it at the top of the page.");
  return { ...fields, api_key: key };
}

async function translate(pause = 0) {
  const signal = nextText();
  isSwapPending = false;
  saveState();
  const tooLong = showCount();
  if (tooLong || !text.value.trim()) {
    const most = settings.charLimit.toLocaleString("en");
    const advice = `The text has over ${most} characters. Shorten it, or translate it as a file.`;
    finish({}, tooLong ? advice : "");
    return;
  }
  translation.ariaBusy = "true";
  showDirection();
  await new Promise((resolve) => setTimeout(resolve, pause));
  if (signal.aborted) return;
  try {
    const answer = await awaitRequest(translateText({ ...commonFields(), q: text.value }, signal));
    if (signal.aborted) return;
    if (leaveGuessedTarget(answer.detectedLanguage?.language)) translate();
    else finish(answer);
  } catch (error) {
    if (!signal.aborted) finish({}, error.message, translate);
  }
}

function finish(answer, error, retry) {
  detected = answer.detectedLanguage?.language ?? null;
  showTranslation(answer.translatedText ?? "");
  showDirection();
  showError("error", error, retry);
  if (isSwapPending && !$("swap").disabled) swap();
}

async function upload(file) {
  const signal = nextFile();
  const into = nameOf(target.value);
  $("download").download = file.name.replace(/\.[^.]*$/, (suffix) => `.${target.value}${suffix}`);
  const name = `\u2068${file.name}\u2069`; // isolated, or a right-to-left name reorders the line
  const report = (message, blob) => {
    show("document", message, "document-text");
    $("download").hidden = !blob;
    URL.revokeObjectURL($("download").href);
    $("download").href = blob ? URL.createObjectURL(blob) : "";
  };
  const formats = settings.supportedFilesFormat;
  if (!formats.some((suffix) => file.name.toLowerCase().endsWith(suffix))) {
    pendingFile = null;
    report("");
    const advice = `Use ${formats.join(", ")}.`;
    showError("file-error", `${name} is not a kind of file that can be translated. ${advice}`);
    return;
  }
  pendingFile = file;
  showError("file-error");
  report(`Translating ${name} into ${into}…`);
  try {
    const blob = await awaitRequest(translateFile({ ...commonFields(), file }, signal));
    if (signal.aborted) return;
    pendingFile = null;
    report(`${name} is ready in ${into}.`, blob);
  } catch (error) {
    if (signal.aborted) return;
    if (error.message.includes("in the target language") && leaveGuessedTarget(target.value)) {
      changeDirection();
      return;
    }
    report("");
    showError("file-error", `${name}: ${error.message}`, () => upload(file));
  }
}

async function copy() {
  try {
    await navigator.clipboard.writeText(translation.textContent);
    $("copied").textContent = "Copied";
  } catch {
    // Browsers offer the clipboard only over HTTPS and on the loopback.
    getSelection().selectAllChildren(translation);
    $("copied").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C to copy";
  }
}

// Events

function listenForFiles() {
  $("choose").addEventListener("click", () => $("file").click());
  $("file").addEventListener("change", ({ target: input }) => {
    if (input.files.length) upload(input.files[0]);
    input.value = ""; // so that the same file can be chosen again
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      $("translator").classList.toggle("dropping", type === "dragover");
      if (type !== "drop") return;
      const { files } = event.dataTransfer;
      if (files.length === 1) upload(files[0]);
      else showError("file-error", "Drop one file at a time.");
    });
  }
}

function listen() {
  text.addEventListener("input", () => {
    if (!$("file-error").hidden) pendingFile = null; // typing dismisses a failed upload
    showError("file-error");
    translate(TYPING_PAUSE);
  });
  $("key").addEventListener("input", () => translate(TYPING_PAUSE));
  source.addEventListener("change", () => {
    detected = null;
    fillTargets();
    changeDirection();
  });
  target.addEventListener("change", () => {
    targetIsGuess = false;
    changeDirection();
  });
  $("swap").addEventListener("click", swap);
  $("restore").addEventListener("click", restoreDraft);
  $("copy").addEventListener("click", copy);
  window.addEventListener("focus", refreshLanguages);
  listenForFiles();
}

async function start() {
  const state = loadState();
  if (state) text.value = state.text; // even if the server does not answer
  try {
    const answers = await awaitRequest(Promise.all([getSettings(), getLanguages()]));
    if (settings) return; // "Try again" was pressed twice
    settings = answers[0];
    setLanguages(answers[1]);
  } catch (error) {
    showError("error", error.message, start);
    return;
  }
  if (state) {
    ({ targetIsGuess, swappedInText, drafts } = state);
    selectDirection(state);
  }
  $("key-field").hidden = !settings.keyRequired;
  $("file").accept = settings.supportedFilesFormat.join(",");
  $("formats").textContent = `Files: ${settings.supportedFilesFormat.join(" ")}`;
  $("translator").disabled = false;
  listen();
  translate();
}

start();

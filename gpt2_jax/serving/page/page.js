// The frame around the views: the key, the buttons, the keyboard, and the job that is running.

import { json } from "./api.js";
import { $, VIEWS, element } from "./views.js";

const views = {};
let current, lastJob, running;

const boxes = () => $(current).querySelectorAll("textarea");

function report(error) {
  const lost = error instanceof TypeError;
  $("error").textContent = lost ? "The server does not answer. Is it running?" : error.message;
  $("error").scrollIntoView({ block: "nearest" });
  $("unlock").hidden = error.status !== 401;
}

function refresh(status) {
  const focused = document.activeElement;
  $("status").textContent = status;
  $("work").ariaBusy = String(Boolean(running));
  $("run").disabled = Boolean(running);
  $("stop").disabled = !running;
  $("retry").disabled = $("more").disabled = Boolean(running) || !lastJob;
  // The keyboard must not be left on a button that has just been disabled.
  if (focused.disabled) $(running ? "stop" : "run").focus();
}

async function run(makeJob) {
  if (running) return;
  if (!$("sampling").checkValidity()) {
    $("settings").open = true;
    $("sampling").reportValidity();
    return;
  }
  const job = makeJob();
  if (!job) return;
  const own = (running = new AbortController());
  lastJob = job;
  $("error").textContent = "";
  refresh("Working…");
  let status = "Stopped";
  try {
    status = await job(own.signal);
  } catch (error) {
    if (!own.signal.aborted) report(error);
  }
  if (running !== own) return;  // the page was cleared meanwhile
  running = null;
  refresh(status);
}

function reset() {
  running?.abort();
  running = lastJob = null;
  $("result").replaceChildren();
  $("error").textContent = "";
  refresh("");
  boxes()[0].focus();
}

function show(name) {
  current = name;
  for (const [other, view] of Object.entries(views)) {
    $(other).hidden = other !== name;
    view.tab.ariaPressed = String(other === name);
  }
  $("run").textContent = views[name].action;
  $("more").hidden = !views[name].keep;
  $("settings").hidden = $("stop").hidden = $("retry").hidden = name === "predict";
  $("persona-field").hidden = name !== "chat";
  const send = name === "chat" ? "Enter sends. Shift+Enter begins a line." : "Ctrl+Enter runs.";
  $("keys").textContent = name === "predict" ? send : `${send} Esc stops.`;
  reset();
}

async function start() {
  const about = await json("about");
  $("unlock").hidden = true;
  $("error").textContent = "";
  if (current) return;
  document.title = $("name").textContent = about.model;
  $("facts").textContent = `gpt2_jax · context of ${about.context.toLocaleString("en")} tokens`;
  for (const name of about.views) {
    const view = (views[name] = VIEWS[name](about));
    view.tab = element("button", { onclick: () => show(name) }, view.title);
    if (about.views.length > 1) $("views").append(view.tab);
  }
  $("settings").open = matchMedia("(min-width: 46rem)").matches;
  document.querySelector("main").hidden = false;
  show(about.views[0]);
}

$("work").onsubmit = (event) => {
  event.preventDefault();
  run(views[current].begin);
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim().replace(/[^!-~]/g, "?"));
  start().catch(report);
};
$("stop").onclick = () => running?.abort();
$("retry").onclick = () => run(() => lastJob);
$("more").onclick = () => {
  views[current].keep();
  reset();
};
$("clear").onclick = () => {
  boxes().forEach((box) => (box.value = ""));
  views[current].clear?.();
  reset();
};
document.onkeydown = (event) => {
  if (event.isComposing || !current) return;
  if (event.key === "Escape") running?.abort();
  const sends = event.target === $("message") && !event.shiftKey;
  if (event.key === "Enter" && (sends || event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    run(views[current].begin);
  }
};

start().catch((error) => {
  report(error);
  if (error.status === 401) {
    $("error").textContent = "";
    $("key").focus();
  }
});

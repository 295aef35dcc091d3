// The uses of a model. A view's `begin` reads its form and returns a job, which Retry runs again.
// Text only ever becomes a text node.

import { json, stream } from "./api.js";

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function sampling() {
  const given = [...new FormData($("sampling"))].filter(([, value]) => value !== "");
  const stop = $("stop-text").value.replaceAll("\\n", "\n") || null;
  return { ...Object.fromEntries(given.map(([name, value]) => [name, Number(value)])), stop };
}

function completion(body, given) {
  return (signal) => {
    const drawn = element("span", { className: "drawn" });
    const before = given ? [element("span", { className: "given" }, given)] : [];
    $("result").replaceChildren(element("p", { className: "text" }, ...before, drawn));
    return stream("v1/completions", { ...body, ...sampling() }, signal, (text) =>
      drawn.append(given || drawn.textContent ? text : text.trimStart()),
    );
  };
}

// Fills a section with a box for each field, and returns a function that reads them as a row.
function form(section, fields) {
  const boxes = fields.map(() => element("textarea", { rows: 3, dir: "auto" }));
  section.replaceChildren(...fields.map((name, i) => element("label", {}, name, boxes[i])));
  return () => Object.fromEntries(fields.map((name, i) => [name, boxes[i].value]));
}

function write() {
  return {
    title: "Write",
    action: "Continue",
    begin: () => completion({ prompt: $("prompt").value, raw: true }, $("prompt").value),
    keep: () => ($("prompt").value = $("result").textContent),
  };
}

function template(about) {
  const row = form($("template"), about.fields);
  return { title: "Template", action: "Answer", begin: () => completion({ row: row() }) };
}

function chat() {
  const turns = $("turns");
  const add = (role, text) => {
    turns.querySelector(".drawn")?.classList.remove("drawn");
    const turn = turns.appendChild(element("li", { className: role, dir: "auto" }, text));
    turn.dataset.role = role;
    return turn;
  };
  const begin = () => {
    if (!$("message").value.trim()) return null;
    const asked = add("user", $("message").value);
    const talk = [...turns.children].map((x) => ({ role: x.dataset.role, content: x.textContent }));
    const reply = add("assistant", "");
    reply.classList.add("drawn");
    $("message").value = "";
    return async (signal) => {
      const persona = $("persona").value.split("\n").filter((line) => line.trim());
      const messages = [...persona.map((content) => ({ role: "system", content })), ...talk];
      const show = (text) => {
        reply.append(text);
        turns.scrollTop = turns.scrollHeight;
      };
      reply.replaceChildren();
      turns.append(asked, reply);
      show("");
      try {
        return await stream("v1/chat/completions", { messages, ...sampling() }, signal, show);
      } catch (error) {
        if (error.status) {  // a refused message is not part of the conversation
          $("message").value ||= asked.textContent;
          asked.remove();
          reply.remove();
        }
        throw error;
      }
    };
  };
  return { title: "Chat", action: "Send", begin, clear: () => turns.replaceChildren() };
}

function chances(pairs) {
  const rows = pairs.sort((a, b) => b[1] - a[1]).flatMap(([label, value]) => [
    element("span", { className: "label" }, label),
    element("progress", { value, ariaLabel: label }),
    element("span", { className: "share" }, `${(100 * value).toFixed(1)}%`),
  ]);
  return element("div", { className: "chances" }, ...rows);
}

function tagged(text, spans, labels) {
  const characters = [...text];  // the offsets count characters, and a string's indices do not
  const part = (start, end) => characters.slice(start, end).join("");
  const shown = element("p", { className: "text tagged" });
  let done = 0;
  for (const { start, end, label } of spans) {
    const mark = element("mark", {}, part(start, end), element("small", {}, String(label)));
    mark.style.setProperty("--hue", (170 + 137 * labels.indexOf(label)) % 360);
    shown.append(part(done, start), mark);
    done = end;
  }
  shown.append(part(done));
  return shown;
}

function predict({ task, fields, labels }) {
  const read = form($("predict"), task === "choose" ? [...fields, "candidates"] : fields);
  if (task === "choose") $("predict").lastChild.lastChild.placeholder = "One on each line.";
  const shown = (row, { prediction, probabilities }) => {
    if (task === "tag") return [tagged(row[fields[0]], prediction, labels)];
    let verdict = String(prediction);
    if (!probabilities) verdict = String(Number(prediction.toPrecision(4)));
    if (task === "multilabel") verdict = prediction.join(", ") || "No label";
    if (task === "choose") verdict = row.candidates[prediction];
    const pairs = Object.entries(probabilities ?? {});
    const named = task === "choose" ? pairs.map(([i, share]) => [row.candidates[i], share]) : pairs;
    return [element("p", { className: "verdict" }, verdict), chances(named)];
  };
  const begin = () => {
    const row = read();
    if (task === "choose") row.candidates = row.candidates.split("\n").filter((x) => x.trim());
    return async (signal) => {
      $("result").replaceChildren();
      const [found] = await json("predict", { inputs: [row] }, signal);
      $("result").replaceChildren(...shown(row, found));
      return task === "tag" ? `Spans found: ${found.prediction.length}` : "Done";
    };
  };
  return { title: "Predict", action: "Predict", begin };
}

export const VIEWS = { write, chat, template, predict };

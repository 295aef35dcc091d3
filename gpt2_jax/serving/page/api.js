// Calls to the server. Paths are relative, so that a proxy may put it under a prefix.

async function call(path, body, signal) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function json(path, body, signal) {
  return (await call(path, body, signal)).json();
}

// Hands each piece of one sample to `onText`, and returns a line that says how it ended.
export async function stream(path, body, signal, onText) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await call(path, streamed, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "", finish;
  for (let read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      const { error, choices, usage } = JSON.parse(event.slice("data: ".length));
      if (error) throw new Error(error.message);
      if (usage) {
        const count = usage.completion_tokens;
        return `${count} token${count === 1 ? "" : "s"}${finish === "length" ? ", the limit" : ""}`;
      }
      onText(choices[0].text ?? choices[0].delta.content);
      finish = choices[0].finish_reason;
    }
  }
  throw new Error("The server broke off its answer. Retry.");
}

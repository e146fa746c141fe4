// Three repeats at once, streamed and not, with Node's own fetch.
async function ask(stream) {
  const reply = await fetch(`${process.env.OPENAI_BASE_URL}/chat/completions`, {
    method: "POST",
    headers: { "content-type": "application/json", authorization: "Bearer sk-dummy-secret" },
    body: JSON.stringify({ model: "m", messages: [{ role: "user", content: "question" }], stream }),
  });
  return reply.text();
}

const replies = await Promise.all([false, false, false, true, true, true].map(ask));
console.log(JSON.stringify(replies.sort()));

// Builds the elements of a question's row and of its details. The data becomes text nodes only.

const data = JSON.parse(document.getElementById("data").textContent);
const EXCERPT_LENGTH = 300;
const SHORT_REMOVAL = 16;

// How many prompts hold each paragraph. The rarest of a prompt's paragraphs is its question.
const paragraphUses = new Uint32Array(data.paragraphs.length);
for (const row of data.rows) {
  for (const place of paragraphsOf(row.prompts[0])) paragraphUses[place]++;
}

function paragraphsOf(prompt) {
  return prompt.flatMap(([, places]) => places);
}

function textOf(places) {
  return places.map((place) => data.paragraphs[place]).join("\n\n");
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function shortNumber(value) {
  return String(Number(value.toPrecision(4)));
}

// Returns the chosen metric's name, or with no choice the first that the question has.
function metricOf(row, chosen) {
  return chosen || Object.keys(row.replies.find((reply) => reply?.scores)?.scores ?? {})[0];
}

// Returns how far a run's score lies above the first run's, or NaN if either has none.
function scoreChange(row, run, metric) {
  return row.replies[run]?.scores?.[metric] - row.replies[0]?.scores?.[metric];
}

function excerpt(text) {
  if (!text.trim()) return element("span", "muted", text ? "(only whitespace)" : "(empty)");
  return element("span", "excerpt", text.slice(0, EXCERPT_LENGTH));
}

// A long answer often reasons first and concludes last, so its first and last lines are shown.
function answerExcerpt(text) {
  const lines = text.trim().split("\n");
  if (lines.length < 2) return excerpt(text);
  return element("span", "ends", excerpt(`${lines[0]} …`), excerpt(lines.at(-1)));
}

function questionOf(row) {
  const places = paragraphsOf(row.prompts[0]).filter((place) => data.paragraphs[place].trim());
  if (!places.length) return row.choices[0] ?? "";
  const fewest = places.reduce((least, place) => Math.min(least, paragraphUses[place]), Infinity);
  const at = places.findLastIndex((place) => paragraphUses[place] === fewest);
  // The options of a multiple-choice question may have a paragraph of their own.
  const areOptions = at > 0 && /^\s*\(?A[.)] /.test(data.paragraphs[places[at]]);
  return textOf(places.slice(areOptions ? at - 1 : at, at + 1));
}

function answerOf(row, reply) {
  if ("best" in reply) return row.choices[reply.best];
  if (reply.samples) return reply.samples[0];
  return `logprob ${logprobText(reply.logprobs[0])}`;
}

function logprobText(logprob) {
  return logprob === null ? "–" : logprob.toFixed(3);
}

function scoreNote(row, run, metric) {
  const change = scoreChange(row, run, metric);
  const [tone, word] = change > 0 ? ["good", " ▲ better"] : change < 0 ? ["bad", " ▼ worse"] : ["", ""];
  return element("span", tone, `${metric} ${shortNumber(row.replies[run].scores[metric])}${word}`);
}

function answerCell(row, run, metric) {
  const reply = row.replies[run];
  if (!reply) return element("td", "muted", "not asked");
  const change = scoreChange(row, run, metric);
  const notes = element(
    "span",
    "notes",
    reply.refused && element("span", "warn", "refused"),
    reply.scores?.[metric] !== undefined && scoreNote(row, run, metric),
    reply.changed && !change && element("span", "", "changed"),
    reply.samples?.length > 1 && element("span", "", `1 of ${reply.samples.length} samples`),
    reply.prompt && element("span", "", "other prompt"),
  );
  const tone = change > 0 ? "better" : change < 0 ? "worse" : reply.changed ? "changed" : "";
  return element("td", tone, answerExcerpt(answerOf(row, reply)), notes);
}

function questionRow(number, chosenMetric) {
  const row = data.rows[number];
  const button = element("button", "", excerpt(questionOf(row)), element("span", "notes", row.task));
  button.type = "button";
  button.ariaExpanded = "false";
  const heading = element("th", "", button);
  heading.scope = "row";
  const metric = metricOf(row, chosenMetric);
  const made = element("tr", "row", heading, ...data.runs.map((_, run) => answerCell(row, run, metric)));
  made.dataset.number = number;
  return made;
}

// Returns a text, marked where it differs from the `original`, if there is one.
function markedText(text, original) {
  if (!text && !original) return element("div", "text muted", "(empty)");
  const made = element("div", "text data");
  const pieces = original === undefined ? [["", text]] : wordDiff(original, text);
  // Removed words would bury a text that is mostly new, and the original stands beside it anyway.
  const removed = pieces.reduce((sum, [kind, piece]) => sum + (kind === "del" ? piece.length : 0), 0);
  const showsRemoved = removed <= Math.max(SHORT_REMOVAL, text.length / 3) || !text;
  for (const [kind, piece] of pieces) {
    if (kind !== "del" || showsRemoved) made.append(kind ? element(kind, "", piece) : piece);
  }
  return made;
}

function runName(run) {
  return element("span", `run run-${run % 6}`, data.runs[run]);
}

function promptCard(row, place) {
  const [prompt, first] = [row.prompts[place], row.prompts[0]];
  const askers = data.runs.flatMap((_, run) => (row.replies[run] && (row.replies[run].prompt ?? 0) === place ? [runName(run)] : []));
  const card = element("div", "card prompt", row.prompts.length > 1 && element("div", "notes", ...askers));
  prompt.forEach(([role, places], turn) => {
    // Turns are compared from the end, as a system prompt or an example is added at the start.
    const original = first[turn + first.length - prompt.length]?.[1] ?? [];
    if (role) card.append(element("small", "", role));
    card.append(markedText(textOf(places), place ? textOf(original) : undefined));
  });
  card.tabIndex = 0; // A long prompt scrolls, which a keyboard can do only where it has the focus.
  return card;
}

function choicesTable(row) {
  const heads = data.runs.map((_, run) => element("th", "number", runName(run)));
  const lines = row.choices.map((choice, place) => {
    const cells = row.replies.map((reply) =>
      element("td", reply?.best === place ? "number best" : "number", logprobText(reply?.logprobs?.[place] ?? null)),
    );
    return element("tr", "", element("th", "text data", choice), ...cells);
  });
  const head = element("thead", "", element("tr", "", element("th", "", "Choice"), ...heads));
  return element("div", "card", element("table", "", head, element("tbody", "", ...lines)));
}

function replyCard(row, run) {
  const [reply, first] = [row.replies[run], row.replies.find(Boolean)];
  const scores = Object.keys(reply.scores ?? {}).map((metric) => scoreNote(row, run, metric));
  const card = element(
    "div",
    "card reply",
    element("b", "", runName(run)),
    element("div", "notes", element("span", "", reply.model), reply.refused && element("span", "warn", "refused"), ...scores),
  );
  reply.samples?.forEach((sample, place) => {
    if (reply.samples.length > 1) card.append(element("small", "", `sample ${place + 1}`));
    card.append(markedText(sample, reply === first ? undefined : first.samples?.[place]));
  });
  return card;
}

function detailRow(number) {
  const row = data.rows[number];
  const asked = data.runs.flatMap((_, run) => (row.replies[run] ? [run] : []));
  const cell = element(
    "td",
    "",
    element("h3", "", row.prompts.length > 1 ? "Prompts" : "Prompt"),
    element("div", "columns", ...row.prompts.map((_, place) => promptCard(row, place))),
    row.choices.length && element("h3", "", "Logprobs"),
    row.choices.length && choicesTable(row),
    element("h3", "", row.choices.length ? "Scores" : "Answers"),
    element("div", "columns", ...asked.map((run) => replyCard(row, run))),
  );
  cell.colSpan = data.runs.length + 1;
  return element("tr", "detail", cell);
}

// Shows what the URL's fragment asks for: the view, the filters, the page and the open row.

const PAGE_SIZE = 100;
const FILTERS = ["search", "task", "show", "run", "metric"];
const form = document.getElementById("filters");
const body = document.querySelector("#answers > tbody");
const lowerCaseParagraphs = data.paragraphs.map((paragraph) => paragraph.toLowerCase());
let state = new URLSearchParams();

const SHOWS = {
  changed: (row, run) => row.replies[run]?.changed,
  better: (row, run, metric) => scoreChange(row, run, metric) > 0,
  worse: (row, run, metric) => scoreChange(row, run, metric) < 0,
  refused: (row, run) => row.replies[run]?.refused,
  missing: (row, run) => !row.replies[run],
};

function searchFor(text) {
  const inParagraph = lowerCaseParagraphs.map((paragraph) => paragraph.includes(text));
  const holds = (each) => each.toLowerCase().includes(text);
  return (row) =>
    row.prompts.some((prompt) => paragraphsOf(prompt).some((place) => inParagraph[place])) ||
    row.choices.some(holds) ||
    row.replies.some((reply) => reply?.samples?.some(holds));
}

function matchingRows() {
  const { search, task, show, run, metric } = Object.fromEntries(new FormData(form));
  const runs = run ? [Number(run)] : [...data.runs.keys()];
  const isFound = search ? searchFor(search.toLowerCase()) : () => true;
  const isShown = SHOWS[show] ?? ((row, each) => row.replies[each]);
  return [...data.rows.keys()].filter((number) => {
    const row = data.rows[number];
    if (task && row.task !== task) return false;
    const rowMetric = metricOf(row, metric);
    return runs.some((each) => isShown(row, each, rowMetric)) && isFound(row);
  });
}

function showAnswers() {
  const matching = matchingRows();
  const pages = Math.ceil(matching.length / PAGE_SIZE);
  const openAt = state.has("row") ? matching.indexOf(Number(state.get("row"))) : -1;
  const wanted = openAt < 0 ? parseInt(state.get("page")) || 1 : Math.floor(openAt / PAGE_SIZE) + 1;
  const page = Math.max(1, Math.min(wanted, pages));
  state.set("page", page);

  const shown = matching.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE);
  body.replaceChildren(...shown.map((number) => questionRow(number, form.elements.metric.value)));
  if (openAt >= 0) openRow(body.children[openAt % PAGE_SIZE]);

  const [part, all] = [matching.length, data.rows.length].map((count) => count.toLocaleString("en"));
  form.elements.count.value = `${part} of ${all}`;
  document.getElementById("nothing").hidden = matching.length > 0;
  document.getElementById("pages").hidden = pages < 2;
  document.getElementById("position").textContent = `Page ${page} of ${pages}`;
  document.getElementById("previous").disabled = page === 1;
  document.getElementById("next").disabled = page === pages;
}

function openRow(row) {
  row.querySelector("button").ariaExpanded = "true";
  row.after(detailRow(row.dataset.number));
  // The question comes last, after any examples.
  for (const prompt of body.querySelectorAll(".prompt")) prompt.scrollTop = prompt.scrollHeight;
}

function toggleRow(row) {
  const [open, top] = [body.querySelector("[aria-expanded=true]"), row.getBoundingClientRect().top];
  const wasOpen = row.contains(open);
  if (open) open.ariaExpanded = "false";
  body.querySelector(".detail")?.remove();
  if (!wasOpen) openRow(row);
  // Closing a row above this one would move this one away from under the pointer.
  window.scrollBy(0, row.getBoundingClientRect().top - top);
  remember({ row: wasOpen ? "" : row.dataset.number });
}

// Changes within a view replace the fragment, so that Back leads to the view before.
function remember(changes) {
  for (const [name, value] of Object.entries(changes)) state.set(name, value);
  const kept = [...state].filter(([name, value]) => value && !(name === "page" && value === "1"));
  state = new URLSearchParams(kept);
  history.replaceState(null, "", `#${state}`);
  document.querySelector("nav [data-view=answers]").hash = String(state);
}

function followFragment() {
  state = new URLSearchParams(location.hash.slice(1));
  const view = ["scores", "answers"].includes(state.get("view")) ? state.get("view") : "overview";
  for (const section of document.querySelectorAll("section")) section.hidden = section.dataset.view !== view;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.dataset.view === view ? "page" : null;
  if (view !== "answers") return;
  for (const name of FILTERS) {
    const field = form.elements[name];
    field.value = state.get(name) ?? "";
    if (field.selectedIndex < 0) field.value = "";
  }
  showAnswers();
  remember({});
  const open = body.querySelector("[aria-expanded=true]");
  if (open) open.focus();
  else window.scrollTo(0, 0);
  open?.closest("tr").nextElementSibling.scrollIntoView({ block: "nearest" });
}

function turnPage(step) {
  remember({ page: Number(state.get("page") ?? 1) + step, row: "" });
  showAnswers();
  body.querySelector("button").focus({ preventScroll: true });
  form.scrollIntoView();
}

function onKey(event) {
  if (state.get("view") !== "answers" || event.ctrlKey || event.metaKey || event.altKey) return;
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const buttons = [...body.querySelectorAll(".row button")];
  if (event.key === "/" && event.target !== form.elements.search) {
    form.elements.search.focus();
  } else if (step && (buttons.includes(event.target) || event.target === form.elements.search)) {
    buttons[buttons.indexOf(event.target) + step]?.focus();
  } else {
    return;
  }
  event.preventDefault();
}

form.addEventListener("input", () => {
  remember({ ...Object.fromEntries(new FormData(form)), page: "", row: "" });
  showAnswers();
});
form.addEventListener("submit", (event) => event.preventDefault());
body.addEventListener("click", (event) => {
  const row = event.target.closest(".row");
  // The end of a drag that selects text is a click too.
  const isSelecting = event.detail > 0 && row?.contains(getSelection().anchorNode) && String(getSelection());
  if (row && !isSelecting) toggleRow(row);
});
document.getElementById("previous").addEventListener("click", () => turnPage(-1));
document.getElementById("next").addEventListener("click", () => turnPage(1));
document.addEventListener("keydown", onKey);
window.addEventListener("hashchange", followFragment);
followFragment();

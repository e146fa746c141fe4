// The findings arrive as JSON, and only a screenful becomes elements, as there may be 100,000.
const STEP = 200;
const findings = JSON.parse(document.getElementById("data").textContent);
const form = document.getElementById("filters");
const list = document.getElementById("list");
const more = document.getElementById("more");
let matching = [];

// A text is a list of pieces, of which every second one is part of the match.
function fill(element, pieces) {
  pieces.forEach((piece, number) => {
    const holder = number % 2 ? element.appendChild(document.createElement("mark")) : element;
    holder.append(piece);
  });
}

function card(finding) {
  const element = document.getElementById("finding").content.firstElementChild.cloneNode(true);
  const slot = (name) => element.querySelector(`[data-slot=${name}]`);
  slot("kind").textContent = `${finding.kind} · ${finding.blocking ? "blocks" : "warns"}`;
  slot("kind").classList.add(finding.blocking ? "bad" : "warn");
  for (const name of ["title", "eval", "where"]) slot(name).textContent = finding[name];
  fill(slot("item"), finding.item);
  fill(slot("evidence"), finding.evidence);
  slot("pair").hidden = finding.item.length === 0;
  return element;
}

function showMore() {
  const shown = list.children.length;
  list.append(...matching.slice(shown, shown + STEP).map(card));
  more.hidden = list.children.length === matching.length;
  const [part, all] = [list.children.length, matching.length].map((n) => n.toLocaleString("en"));
  form.elements.count.value = `Showing ${part} of ${all}`;
}

function searchable(finding) {
  const texts = [finding.title, finding.where, finding.item.join(""), finding.evidence.join("")];
  return (finding.searchable ??= texts.join("\n").toLowerCase());
}

function filter() {
  const { search, kind, set, verdict } = Object.fromEntries(new FormData(form));
  matching = findings.filter(
    (finding) =>
      (!kind || finding.kind === kind) &&
      (!set || finding.eval === set) &&
      (!verdict || finding.blocking === (verdict === "blocks")) &&
      (!search || searchable(finding).includes(search.toLowerCase())),
  );
  list.replaceChildren();
  showMore();
}

if (form) {
  form.addEventListener("input", filter);
  form.addEventListener("submit", (event) => event.preventDefault());
  more.addEventListener("click", () => {
    const next = list.children.length;
    showMore();
    list.children[next].focus();
  });
  filter();
}

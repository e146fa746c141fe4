// A word-level diff. It returns pieces such as ["del", "old "], ["ins", "new "] and ["", "same"].

// The table of common subsequences takes two bytes a cell. Past this many cells, the part between
// the shared start and the shared end is shown as replaced whole.
const MOST_CELLS = 16_000_000;

function words(text) {
  // Chinese and Japanese have no spaces, so each of their characters counts as a word.
  const unspaced = "\\p{sc=Han}\\p{sc=Hiragana}\\p{sc=Katakana}";
  return text.match(new RegExp(`(?:(?![${unspaced}])[\\p{L}\\p{M}\\p{N}_])+|\\s+|[^]`, "gu")) ?? [];
}

function wordDiff(oldText, newText) {
  const [before, after] = [words(oldText), words(newText)];
  const shorter = Math.min(before.length, after.length);
  let start = 0;
  while (start < shorter && before[start] === after[start]) start++;
  let end = 0;
  while (end < shorter - start && before.at(-1 - end) === after.at(-1 - end)) end++;
  const middle = (list) => list.slice(start, list.length - end);
  return joinedEdits([
    ["", before.slice(0, start).join("")],
    ...edits(middle(before), middle(after)),
    ["", before.slice(before.length - end).join("")],
  ]);
}

function edits(before, after) {
  const width = after.length + 1;
  if ((before.length + 1) * width > MOST_CELLS) {
    return [["del", before.join("")], ["ins", after.join("")]];
  }
  // common[i * width + j] is the number of words that before[i..] and after[j..] share in order.
  const common = new Uint16Array((before.length + 1) * width);
  for (let i = before.length - 1; i >= 0; i--) {
    for (let j = after.length - 1; j >= 0; j--) {
      const at = i * width + j;
      common[at] =
        before[i] === after[j] ? common[at + width + 1] + 1 : Math.max(common[at + width], common[at + 1]);
    }
  }
  const pieces = [];
  for (let i = 0, j = 0; i < before.length || j < after.length; ) {
    const at = i * width + j;
    if (before[i] === after[j]) {
      pieces.push(["", before[i++]]);
      j++;
    } else if (j === after.length || (i < before.length && common[at + width] >= common[at + 1])) {
      pieces.push(["del", before[i++]]);
    } else {
      pieces.push(["ins", after[j++]]);
    }
  }
  return pieces;
}

// Edits with only a space between them read better as one phrase removed and one added.
function joinedEdits(pieces) {
  const joined = [];
  let [removed, added] = ["", ""];
  pieces.forEach(([kind, text], place) => {
    const isGap = !kind && text === " " && (removed || added) && pieces[place + 1]?.[0];
    if (kind === "del" || isGap) removed += text;
    if (kind === "ins" || isGap) added += text;
    if (!kind && !isGap) {
      joined.push(["del", removed], ["ins", added], ["", text]);
      [removed, added] = ["", ""];
    }
  });
  return joined.filter(([, text]) => text);
}

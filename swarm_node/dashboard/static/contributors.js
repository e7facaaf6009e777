// The contributors by rank: the first hundred, or those that the search box finds.

import { element, fill, foreign, whole } from "./text.js";

const MAX_ROWS = 100;

const search = document.getElementById("search");
const folded = (text) => text.normalize("NFKD").replace(/\p{M}|\p{Cf}/gu, "").toLowerCase().trim();
let ranked = [];

function row({ rank, name, tokens }) {
  const bar = element("div", "bar");
  bar.style.width = `${(100 * tokens) / (ranked[0].tokens || 1)}%`;
  const words = [element("span", "quiet rank", whole(rank)), foreign(name), element("span", "quiet", whole(tokens))];
  return element("li", "", element("div", "ends", ...words), bar);
}

function footnote(found) {
  if (!ranked.length) return "Tokens count once their round is committed.";
  if (!found.length) return "Nobody of that name has had tokens accepted yet.";
  return found.length > MAX_ROWS ? `and ${whole(found.length - MAX_ROWS)} more, whom the search finds` : "";
}

function draw() {
  const wanted = folded(search.value);
  // Every id holds most short words somewhere, so only its ends count.
  const isId = (id) => wanted.length >= 6 && (id.startsWith(wanted) || id.endsWith(wanted));
  const found = ranked.filter(({ name, peer }) => folded(name).includes(wanted) || isId(folded(peer)));
  const note = footnote(found);
  fill("contributors", ...found.slice(0, MAX_ROWS).map(row), ...(note ? [element("li", "quiet", note)] : []));
}

export function showContributors(contributors) {
  ranked = contributors.toSorted((a, b) => b.tokens - a.tokens).map((one, index) => ({ ...one, rank: index + 1 }));
  search.hidden = ranked.length < 10 && !search.value;
  draw();
}

search.addEventListener("input", draw);

const number = text => text === "inf" ? Infinity : Number(text.replace(/%$/, ""));
const order = (a, b) => isNaN(number(a)) || isNaN(number(b)) ? a.localeCompare(b) : number(a) - number(b) || 0;
for (const head of document.querySelectorAll("th")) head.addEventListener("click", () => {
  const sign = head.getAttribute("aria-sort") === "descending" ? 1 : -1, body = head.closest("table").tBodies[0];
  for (const other of head.parentNode.cells) other.removeAttribute("aria-sort");
  head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const cell = row => row.cells[head.cellIndex].textContent;
  for (const row of [...body.rows].sort((a, b) => sign * order(cell(a), cell(b)))) body.append(row);
});

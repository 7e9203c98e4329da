// Makes each leaderboard sortable and filterable, and marks what scrolls. The page works without it.

/** Sort the rows of `table` by the column of `heading`, reversing the order on a second call. */
function sortRows(table, heading, lowerIsBetter) {
  const column = heading.cellIndex;
  const currentOrder = heading.getAttribute("aria-sort");
  const isAscending = currentOrder ? currentOrder === "descending" : column === 0 || lowerIsBetter;
  const sign = isAscending ? 1 : -1;
  const rows = [...table.tBodies[0].rows].sort((firstRow, secondRow) => {
    const texts = [firstRow, secondRow].map((row) => row.cells[column].textContent);
    if (column === 0) return sign * texts[0].localeCompare(texts[1]);
    const [first, second] = texts.map(parseFloat);
    // A cell without a number is last in either order.
    if (isNaN(first) || isNaN(second)) return isNaN(first) - isNaN(second);
    return sign * (first - second);
  });
  table.tBodies[0].append(...rows);
  for (const other of table.tHead.rows[0].cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", isAscending ? "ascending" : "descending");
}

/** Show the rows of `table` whose label contains one of the comma-separated terms of `query`. */
function filterRows(table, query) {
  const terms = query.toLowerCase().split(",").map((term) => term.trim()).filter(Boolean);
  for (const row of table.tBodies[0].rows) {
    const label = row.cells[0].textContent.toLowerCase();
    row.hidden = terms.length > 0 && !terms.some((term) => label.includes(term));
  }
}

for (const leaderboard of document.querySelectorAll(".leaderboard")) {
  const table = leaderboard.querySelector("table");
  const lowerIsBetter = "lowerIsBetter" in leaderboard.dataset;
  for (const heading of table.tHead.rows[0].cells) {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    button.addEventListener("click", () => sortRows(table, heading, lowerIsBetter));
    heading.append(button);
  }
  const input = leaderboard.querySelector("input");
  input.hidden = false;
  input.addEventListener("input", () => filterRows(table, input.value));
}

const observer = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    target.classList.toggle("overflows", target.scrollWidth > target.clientWidth);
  }
});
for (const element of document.querySelectorAll(".scroll")) observer.observe(element);

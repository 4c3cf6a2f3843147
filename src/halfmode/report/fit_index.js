// Sorts and filters the table of lenses. Only the displayed rows are in the document, so layout time is bounded.
const table = document.getElementById("lenses");
const [searchInput, statusSelect, detectedCheckbox, countOutput, moreButton] =
  ["search", "status", "detected", "count", "more"].map((id) => document.getElementById(id));
const batchSize = Number(table.dataset.batchSize);
const rows = [...table.tBodies[0].rows];
const collator = new Intl.Collator("en", { numeric: true });
let displayedCount = batchSize;

function matchesFilters(row) {
  const text = `${row.firstElementChild.textContent} ${row.lastElementChild.textContent}`.toLowerCase();
  return text.includes(searchInput.value.trim().toLowerCase())
    && ["", row.dataset.status].includes(statusSelect.value)
    && (!detectedCheckbox.checked || "detected" in row.dataset);
}

function displayRows(maxCount) {
  const matchingRows = rows.filter(matchesFilters);
  const displayedRows = matchingRows.slice(0, maxCount);
  displayedCount = maxCount;
  for (const row of displayedRows.filter((row) => row.hidden)) {
    row.hidden = false;
    // Browsers may ignore loading="lazy" for local files, so a thumbnail gets its source when its row is displayed.
    for (const image of row.querySelectorAll("img")) image.src = image.dataset.src;
  }
  table.tBodies[0].replaceChildren(...displayedRows);
  countOutput.value = `${matchingRows.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} lenses`;
  moreButton.hidden = matchingRows.length <= maxCount;
}

// Cells without a number sort last in both directions.
function compareCells(first, second, sign) {
  const [firstValue, secondValue] = [first.dataset.value, second.dataset.value];
  if (firstValue === undefined) return sign * collator.compare(first.textContent, second.textContent);
  if (firstValue === "" || secondValue === "") return (firstValue === "") - (secondValue === "");
  return sign * (firstValue - secondValue);
}

function sortRows(header) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const cell of header.parentElement.cells) cell.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  rows.sort((first, second) => compareCells(first.cells[header.cellIndex], second.cells[header.cellIndex], sign));
  displayRows(batchSize);
}

for (const header of table.tHead.rows[0].cells) header.addEventListener("click", () => sortRows(header));
document.getElementById("filters").addEventListener("input", () => displayRows(batchSize));
moreButton.addEventListener("click", () => displayRows(2 * displayedCount));
// A browser restores the filters' values on back navigation, just before this event.
addEventListener("pageshow", () => displayRows(displayedCount));

// Tab-separated tables, quoted as keras-sed's others are.

// Text that a spreadsheet would evaluate as a formula gets an apostrophe.
function escapeCell(value) {
  const text = String(value ?? "").replace(/^(?='*[=+\-@])/, "'");
  return /["\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function unescapeCell(text) {
  const unquotedText = /^".*"$/s.test(text) ? text.slice(1, -1).replaceAll('""', '"') : text;
  return unquotedText.replace(/^'(?='*[=+\-@])/, "");
}

// Returns an object for each row, keyed by the header.
function parseTable(text) {
  const rows = [[]];
  for (const [, cell, separator] of text.matchAll(/("(?:[^"]|"")*"|[^\t\r\n]*)(\t|\r?\n|$)/g)) {
    rows.at(-1).push(unescapeCell(cell));
    if (separator !== "\t") rows.push([]);
  }
  const [header = [], ...body] = rows.filter((row) => row.some(Boolean));
  return body.map((row) => Object.fromEntries(header.map((name, index) => [name, row[index] ?? ""])));
}

// Saves `rows`, which are objects keyed by `columns`. A missing value is an empty cell.
function downloadTable(filename, columns, rows) {
  const lines = [columns, ...rows.map((row) => columns.map((name) => row[name]))];
  const text = lines.map((cells) => `${cells.map(escapeCell).join("\t")}\n`).join("");
  const href = URL.createObjectURL(new Blob([text], { type: "text/tab-separated-values" }));
  Object.assign(document.createElement("a"), { href, download: filename }).click();
}

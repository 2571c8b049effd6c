// Conversion between marks and the rows of a review table.

const TABLE_COLUMNS = ["filename", "onset", "offset", "event_label", "status", "score", "origin", "order", "stratum_size", "sample_size"];

// A spreadsheet may have saved the table with decimal commas, at which parseFloat would stop.
const parseSeconds = (text = "") => parseFloat(text.replace(",", "."));

// A card has one row with its score and sampling. A changed class and an added span have further rows, without those.
function listRows(marks, order) {
  return marks.cards.flatMap((card, index) => {
    const createRow = ({ onset, offset, label }, status, fields) => ({ filename: card.file, onset, offset, event_label: label, status, ...fields });
    const sampling = { score: card.score, origin: card.kind, order, stratum_size: card.stratumSize, sample_size: card.sampleSize };
    const { mark, added } = marks.entries[index], rows = [];
    if (mark && mark.label !== card.label) {
      rows.push(createRow(card, "rejected", sampling), createRow(mark, "confirmed", { origin: "relabelled" }));
    } else if (mark) {
      rows.push(createRow(mark, mark.status, sampling));
    }
    return [...rows, ...added.map((span) => createRow(span, "confirmed", { origin: "added" }))];
  });
}

// Applies the rows of a review table, which may lack every column after `status`, as one undo step. Returns their counts.
function importRows(marks, tableRows) {
  const rows = tableRows
    .map((row) => ({ ...row, label: cleanName(row.event_label ?? ""), onset: parseSeconds(row.onset), offset: parseSeconds(row.offset) }))
    .filter((row) => ["confirmed", "rejected"].includes(row.status) && row.label && row.onset >= 0 && row.offset >= row.onset);
  const indicesByFile = Map.groupBy(marks.cards.keys(), (index) => marks.cards[index].file);
  const entries = new Map(), indexByRow = new Map(), markedIndices = new Set();
  const getEntry = (index) => entries.get(index) ?? marks.entries[index];
  const computeDistance = (row, card) => Math.abs(row.onset - card.onset) + Math.abs(row.offset - card.offset);
  const isInSnippet = (row, card) => row.onset >= card.snippet.start - 1e-6 && row.onset <= card.snippet.end + 1e-6;
  const toSpan = (row) => ({ ...getSpan(row), label: marks.resolveClass(row.label) });

  function findNearestCard(row, isEligible) {
    const indices = (indicesByFile.get(row.filename) ?? []).filter((index) => isEligible(marks.cards[index], index));
    return indices.sort((first, second) => computeDistance(row, marks.cards[first]) - computeDistance(row, marks.cards[second]))[0];
  }

  function setMark(row, index) {
    if (index === undefined) return;
    entries.set(index, { ...getEntry(index), mark: { ...toSpan(row), status: row.status } });
    indexByRow.set(row, index);
    markedIndices.add(index);
  }

  function matchOwnCard(row, isMatch) {
    if (indexByRow.has(row) || ["added", "relabelled"].includes(row.origin)) return;
    const isEligible = (card, index) => !markedIndices.has(index) && normalizeName(card.label) === normalizeName(row.label) && isMatch(card);
    setMark(row, findNearestCard(row, isEligible));
  }

  // Exact matches go first, so that a row with moved bounds cannot take another row's card.
  for (const row of rows) matchOwnCard(row, (card) => computeDistance(row, card) < 1e-6);
  for (const [rowIndex, row] of rows.entries()) {
    if (row.status === "rejected") continue;
    const isNear = (card) => (isPoint(card) ? isInSnippet(row, card) : row.onset < card.offset && card.onset < row.offset);
    matchOwnCard(row, isNear);
    if (indexByRow.has(row)) continue;
    const previousRow = rows[rowIndex - 1], rejectedIndex = previousRow?.status === "rejected" ? indexByRow.get(previousRow) : undefined;
    const card = marks.cards[rejectedIndex];
    if (card?.file === row.filename && (row.origin ? row.origin === "relabelled" : isNear(card))) setMark(row, rejectedIndex);
  }
  for (const row of rows.filter((other) => other.status === "confirmed" && !indexByRow.has(other))) {
    const index = findNearestCard(row, (card) => isInSnippet(row, card));
    if (index === undefined) continue;
    const span = toSpan(row), isSame = (other) => other.label === span.label && !computeDistance(other, span);
    const isPresent = indicesByFile.get(row.filename).some((other) => getEntry(other).added.some(isSame));
    if (!isPresent) entries.set(index, { ...getEntry(index), added: [...getEntry(index).added, span] });
    indexByRow.set(row, index);
  }
  marks.commit([...entries]);
  return { matchedCount: indexByRow.size, rowCount: tableRows.length };
}

// The state of a review. Nothing here uses the DOM.
//
// A span is { label, onset, offset }. A card's entry is { mark, added }: `mark` is null or a span with a `status`, and `added`
// lists the spans that were drawn on it. Entries are immutable, and a card is identified by its index.

const EMPTY_ENTRY = { mark: null, added: [] };
const DEFAULT_FILTERS = { label: "", minScore: "0", maxScore: "1", kind: "" };
const MAX_UNDO_STEPS = 500;

const roundSeconds = (seconds) => Number(seconds.toFixed(6));
const getSpan = ({ label, onset, offset }) => ({ label, onset, offset });
const isPoint = (span) => span.onset === span.offset;
const formatScore = (score) => score.toFixed(2);
const cleanName = (text) => text.normalize("NFC").trim().replace(/\s+/g, " ");
const normalizeName = (text) => cleanName(text).toUpperCase().toLowerCase();

// JSON values in a Web Storage area, which may be blocked or full.
class JsonStorage {
  constructor(getArea, reportFailure = () => {}) {
    Object.assign(this, { getArea, reportFailure });
  }

  read(key) {
    try {
      return JSON.parse(this.getArea().getItem(key));
    } catch {
      return null;
    }
  }

  write(key, value) {
    try {
      this.getArea().setItem(key, JSON.stringify(value));
    } catch {
      this.reportFailure();
    }
  }
}

// The marks, with their undo history. Each entry has its own key, so two tabs of a page cannot overwrite each other's.
class Marks {
  onChange = () => {};

  constructor({ id, cards, colours }, storage, tabStorage) {
    Object.assign(this, { cards, storage, tabStorage, prefix: `keras-sed/${id}/`, modelClasses: colours.map(([name]) => name) });
    this.entries = cards.map((_, index) => storage.read(this.prefix + index) ?? EMPTY_ENTRY);
    this.history = tabStorage.read(`${this.prefix}history`) ?? { undo: [], redo: [] };
  }

  get markedCount() {
    return this.entries.filter((entry) => entry.mark).length;
  }

  get addedCount() {
    return this.entries.flatMap((entry) => entry.added).length;
  }

  // Copies the marks that a page of version 0.1.0 stored, for cards that have no entry. Returns their number.
  importLegacyMarks() {
    const changes = this.cards.flatMap(({ legacyId }, index) => {
      const mark = legacyId && !this.storage.read(this.prefix + index) && this.storage.read(`keras-sed ${legacyId}`);
      return mark ? [[index, { mark, added: [] }]] : [];
    });
    this.commit(changes);
    return changes.length;
  }

  // Applies another tab's change.
  reloadKey(key) {
    const index = this.cards.findIndex((_, other) => key === this.prefix + other);
    if (index < 0) return;
    this.entries[index] = this.storage.read(key) ?? EMPTY_ENTRY;
    this.onChange([index]);
  }

  // Returns the card's event with its corrections, followed by its added spans.
  getSpans(index) {
    const { mark, added } = this.entries[index];
    return [getSpan(mark ?? this.cards[index]), ...added];
  }

  listClasses() {
    return [...new Set([...this.modelClasses, ...this.cards.flatMap((_, index) => this.getSpans(index).map((span) => span.label))])];
  }

  // Returns the known class that `text` spells, or else a new name.
  resolveClass(text) {
    return this.listClasses().find((name) => normalizeName(name) === normalizeName(text)) ?? cleanName(text);
  }

  // Changes one of getSpans(index). A change to the card's own event confirms it.
  updateSpan(index, spanIndex, changes) {
    const span = { ...this.getSpans(index)[spanIndex], ...changes };
    const { added } = this.entries[index];
    this.#update(index, spanIndex ? { added: added.with(spanIndex - 1, span) } : { mark: { ...span, status: "confirmed" } });
  }

  addSpan(index, span) {
    this.#update(index, { added: [...this.entries[index].added, span] });
  }

  removeSpan(index, spanIndex) {
    this.#update(index, { added: this.entries[index].added.toSpliced(spanIndex - 1, 1) });
  }

  reject(index) {
    this.#update(index, { mark: { ...getSpan(this.cards[index]), status: "rejected" } });
  }

  unmark(index) {
    this.#update(index, { mark: null });
  }

  clearAll() {
    this.commit(this.cards.map((_, index) => [index, EMPTY_ENTRY]));
  }

  // Applies [index, entry] pairs as one undo step.
  commit(changes) {
    const effectiveChanges = changes.filter(([index, entry]) => JSON.stringify(entry) !== JSON.stringify(this.entries[index]));
    if (!effectiveChanges.length) return;
    this.history = { undo: this.history.undo.slice(1 - MAX_UNDO_STEPS), redo: [] };
    this.#apply(effectiveChanges, this.history.undo);
  }

  // `direction` is "undo" or "redo". Returns the indices of the cards that changed.
  stepHistory(direction) {
    const changes = this.history[direction].pop();
    if (changes) this.#apply(changes, this.history[direction === "undo" ? "redo" : "undo"]);
    return changes?.map(([index]) => index) ?? [];
  }

  #update(index, fields) {
    this.commit([[index, { ...this.entries[index], ...fields }]]);
  }

  #apply(changes, inverseStack) {
    inverseStack.push(changes.map(([index]) => [index, this.entries[index]]));
    for (const [index, entry] of changes) {
      this.entries[index] = entry;
      this.storage.write(this.prefix + index, entry);
    }
    this.tabStorage.write(`${this.prefix}history`, this.history);
    this.onChange(changes.map(([index]) => index));
  }
}

// The filters, the cards that they list, and the card that keys act on.
class Cursor {
  constructor(marks) {
    this.marks = marks;
    const saved = marks.storage.read(`${marks.prefix}cursor`);
    this.setFilters(saved?.filters ?? DEFAULT_FILTERS);
    const index = this.listedIndices.find((other) => other >= saved?.index) ?? this.listedIndices[0];
    this.moveTo(index, index === saved?.index && saved.isFinished);
  }

  // Marking does not update the list, so that no card moves under the pointer.
  setFilters(filters) {
    this.filters = filters;
    this.listedIndices = this.marks.cards.map((_, index) => index).filter((index) => this.#matchesFilters(index));
    this.moveTo(this.listedIndices[0]);
  }

  // `index` is undefined if no card is listed. With `isFinished`, the card was just marked, and a further verdict is ignored.
  moveTo(index, isFinished = false) {
    Object.assign(this, { index, isFinished });
    this.marks.storage.write(`${this.marks.prefix}cursor`, { filters: this.filters, index, isFinished });
  }

  // Returns the listed card that is `distance` after the current one, if any.
  findNeighbour(distance) {
    return this.listedIndices[this.listedIndices.indexOf(this.index) + distance];
  }

  #matchesFilters(index) {
    const card = this.marks.cards[index], { label, minScore, maxScore, kind } = this.filters;
    const score = card.score === null ? null : Number(formatScore(card.score));
    return (
      (score === null || (score >= Number(minScore || 0) && score <= Number(maxScore || 1))) &&
      ["", card.kind, this.marks.entries[index].mark?.status ?? "unmarked"].includes(kind) &&
      ["", card.label, ...this.marks.getSpans(index).map((span) => span.label)].includes(label)
    );
  }
}

// Returns the times of `span` with `boundary` ("onset" or "offset") moved to `seconds`. A point moves whole.
function moveBoundary(span, boundary, seconds, range, minSeconds) {
  // The offset of a truncated event lies outside `range`, and must not jump into it.
  const time = roundSeconds(clamp(seconds, range.start, span[boundary] > range.end ? Infinity : range.end));
  if (isPoint(span)) return { onset: time, offset: time };
  const minLength = Math.min(minSeconds, span.offset - span.onset);
  return boundary === "onset"
    ? { onset: Math.min(time, roundSeconds(span.offset - minLength)) }
    : { offset: Math.max(time, roundSeconds(span.onset + minLength)) };
}

// The controller: connects keys, pointers and scrolling to the state, and renders the page around the cards.
//
// Invariant: an action changes a card only while its spectrogram is in view.

const MIN_VISIBLE_SHARE = 0.75;
const ORDER_TEXTS = {
  sample: "spread over classes and scores",
  score: "those with the highest scores",
  uncertain: "the most informative for training",
};

const getElement = (id) => document.getElementById(id);
const header = document.querySelector("header"), footer = document.querySelector("footer");
const filterInputs = { label: getElement("class-filter"), minScore: getElement("min-score"), maxScore: getElement("max-score"), kind: getElement("kind-filter") };
const marks = new Marks(pageData, new JsonStorage(() => localStorage, reportStorageFailure), new JsonStorage(() => sessionStorage));
const legacyMarkCount = marks.importLegacyMarks();
const cursor = new Cursor(marks), player = new Player(), colours = new Map(pageData.colours);
const views = marks.cards.map((card, index) => new CardView(marks, index, colours.get(card.label)));
const viewsByElement = new Map(views.map((view) => [view.element, view]));
const findView = (target) => viewsByElement.get(target.closest("article"));
let downloadedEntries = null;

function reportStorageFailure() {
  getElement("storage-warning").hidden = false;
}

function showMessage(text) {
  getElement("message").textContent = text;
}

// Visibility

function getViewport() {
  return { top: Math.max(header.getBoundingClientRect().bottom, 0), bottom: footer.getBoundingClientRect().top };
}

function isInView(view, viewport = getViewport()) {
  function computeVisibleShare(element) {
    const { top, bottom, height } = element.getBoundingClientRect();
    return (Math.min(bottom, viewport.bottom) - Math.max(top, viewport.top)) / Math.min(height, viewport.bottom - viewport.top);
  }
  // The card is tested first, because measuring its contents forces their layout.
  return Boolean(view) && !view.element.hidden && computeVisibleShare(view.element) > 0 && computeVisibleShare(view.spectrogram) >= MIN_VISIBLE_SHARE;
}

function scrollToCard(view) {
  const viewport = getViewport();
  Object.assign(document.documentElement.style, {
    scrollPaddingTop: getComputedStyle(header).position === "sticky" ? `${header.offsetHeight}px` : "0",
    scrollPaddingBottom: `${footer.offsetHeight}px`,
  });
  const isTallerThanViewport = view.element.offsetHeight > viewport.bottom - viewport.top;
  view.element.scrollIntoView({ block: isTallerThanViewport ? "start" : "nearest" });
  if (!isInView(view)) view.spectrogram.scrollIntoView({ block: "center" });
}

function selectCard(index, { isFinished = false, shouldScroll = false, shouldFocus = true } = {}) {
  const view = views[index];
  if (player.snippet !== view?.snippet) player.stop();
  cursor.moveTo(index, isFinished);
  document.querySelector("article[aria-current]")?.removeAttribute("aria-current");
  view?.element.setAttribute("aria-current", "true");
  if (shouldFocus) view?.element.focus({ preventScroll: true });
  if (view && shouldScroll) scrollToCard(view);
}

// If the current card is out of view, selects the first unmarked card in view, or else the first in view.
function followScroll() {
  const viewport = getViewport();
  if (isInView(views[cursor.index], viewport)) return;
  const indices = cursor.listedIndices.filter((index) => isInView(views[index], viewport));
  const index = indices.find((other) => !marks.entries[other].mark) ?? indices[0];
  if (index !== undefined) selectCard(index, { shouldFocus: Boolean(findView(document.activeElement)) });
}

// Rendering

// Rebuilding an unchanged list would close its open popup.
function setOptions(list, names, fixedCount) {
  const options = [...list.children];
  if (JSON.stringify(options.slice(fixedCount).map((option) => option.value)) === JSON.stringify(names)) return;
  list.replaceChildren(...options.slice(0, fixedCount), ...names.map((name) => new Option(name, name)));
}

function renderControls() {
  const classes = marks.listClasses(), { markedCount, addedCount } = marks;
  setOptions(getElement("class-names"), classes, 0);
  setOptions(filterInputs.label, [...new Set([...classes, cursor.filters.label])].filter(Boolean), 1);
  for (const [name, input] of Object.entries(filterInputs)) {
    if (input.value !== cursor.filters[name]) input.value = cursor.filters[name];
  }
  getElement("card-count").textContent = `${cursor.listedIndices.length} shown, ${markedCount} marked${addedCount ? `, ${addedCount} added` : ""}`;
  getElement("download").disabled = getElement("clear").disabled = !markedCount && !addedCount;
  getElement("undo").disabled = !marks.history.undo.length;
  getElement("redo").disabled = !marks.history.redo.length;
  getElement("loop").ariaPressed = player.isLooping;
  getElement("speed").textContent = `${{ 1: "1", 0.5: "½", 0.25: "¼", 0.125: "⅛" }[player.speed]}×`;
}

function renderList(selectionOptions) {
  const listedIndices = new Set(cursor.listedIndices);
  for (const view of views) view.element.hidden = !listedIndices.has(view.index);
  renderControls();
  selectCard(cursor.index, { isFinished: cursor.isFinished, shouldScroll: true, ...selectionOptions });
}

function renderNotice() {
  const { cards, totalCount, order } = pageData;
  const slowdownFactor = computeMax(cards.map((card) => card.snippet.slowdownFactor));
  getElement("notice").textContent = [
    !totalCount && "Nothing was detected. A lower --threshold, or --order uncertain, finds more.",
    cards.length < totalCount && `This is a sample of ${cards.length} of ${totalCount.toLocaleString("en")} events: ${ORDER_TEXTS[order]}.`,
    slowdownFactor > 1 && `Ultrasound plays ${slowdownFactor} times slower, so that it can be heard.`,
  ].filter(Boolean).join(" ");
  for (const kind of Object.keys(KIND_TEXTS)) {
    if (cards.some((card) => card.kind === kind)) filterInputs.kind.add(new Option(KIND_TEXTS[kind], kind));
  }
  if (legacyMarkCount) showMessage(`${legacyMarkCount} marks were copied from an earlier page of these events. "Clear marks" removes them here.`);
}

// Actions

// Returns the class that is typed into the card's box as changes to a span, and empties the box.
function takeTypedClass({ labelInput }) {
  const label = marks.resolveClass(labelInput.value);
  labelInput.value = "";
  return label ? { label } : {};
}

// A pointer never scrolls, or the second tap of a double tap would land on the next card.
function applyVerdict(view, isKey, updateMark) {
  if (!(isKey && cursor.isFinished)) updateMark();
  const nextIndex = cursor.findNeighbour(1);
  if (nextIndex === undefined) showMessage("End of the list.");
  if (nextIndex !== undefined && (isKey || isInView(views[nextIndex]))) selectCard(nextIndex, { shouldScroll: isKey });
  else selectCard(view.index, { isFinished: true });
}

function shiftBoundary(view, boundary, direction) {
  const [span] = marks.getSpans(view.index), { stepSeconds } = pageData;
  marks.updateSpan(view.index, 0, moveBoundary(span, boundary, span[boundary] + direction * stepSeconds, view.snippet, stepSeconds));
}

function stepHistory(direction) {
  const indices = marks.stepHistory(direction);
  if (indices.length !== 1) return;
  if (!cursor.listedIndices.includes(indices[0])) cursor.setFilters(DEFAULT_FILTERS);
  cursor.moveTo(indices[0]);
  renderList();
}

function moveCursor(distance) {
  selectCard(cursor.findNeighbour(distance) ?? cursor.index, { shouldScroll: true });
}

function configurePlayer(settings) {
  Object.assign(player, settings).restart();
  renderControls();
}

const cardActions = {
  togglePlayback: (view) => (player.snippet === view.snippet ? player.stop() : player.play(view.snippet, view.range, (seconds) => view.showPlayhead(seconds))),
  confirmEvent: (view, { isKey }) => applyVerdict(view, isKey, () => marks.updateSpan(view.index, 0, takeTypedClass(view))),
  rejectEvent: (view, { isKey }) => applyVerdict(view, isKey, () => {
    view.labelInput.value = "";
    marks.reject(view.index);
  }),
  clearMark: (view) => {
    marks.unmark(view.index);
    selectCard(view.index);
  },
  focusLabelInput: (view) => view.labelInput.focus(),
  removeSpan: (view, { target }) => marks.removeSpan(view.index, Number(target.closest("li").dataset.spanIndex)),
  decreaseOnset: (view) => shiftBoundary(view, "onset", -1),
  increaseOnset: (view) => shiftBoundary(view, "onset", 1),
  decreaseOffset: (view) => shiftBoundary(view, "offset", -1),
  increaseOffset: (view) => shiftBoundary(view, "offset", 1),
  zoomIn: (view) => view.zoom(2),
  zoomOut: (view) => view.zoom(1 / 2),
};
const pageActions = {
  selectNext: () => moveCursor(1),
  selectPrevious: () => moveCursor(-1),
  undo: () => stepHistory("undo"),
  redo: () => stepHistory("redo"),
  toggleLoop: () => configurePlayer({ isLooping: !player.isLooping }),
  cycleSpeed: () => configurePlayer({ speed: player.speed > 1 / 8 ? player.speed / 2 : 1 }),
  chooseTable: () => getElement("table-file").click(),
  clearMarks: () => {
    marks.clearAll();
    showMessage("All marks were cleared. Undo restores them.");
  },
  downloadMarks: () => {
    downloadTable(pageData.downloadName, TABLE_COLUMNS, listRows(marks, pageData.order));
    downloadedEntries = JSON.stringify(marks.entries);
  },
};
const keyBindings = {
  " ": "togglePlayback", arrowdown: "selectNext", j: "selectNext", arrowup: "selectPrevious", k: "selectPrevious",
  y: "confirmEvent", n: "rejectEvent", u: "clearMark", c: "focusLabelInput", z: "undo", l: "toggleLoop", s: "cycleSpeed",
  arrowleft: "decreaseOnset", arrowright: "increaseOnset", "+": "zoomIn", "=": "zoomIn", "-": "zoomOut",
};
const shiftKeyBindings = { arrowleft: "decreaseOffset", arrowright: "increaseOffset", z: "redo" };

// Events

// Returns whether the focused control needs `key`. The filters pass the other shortcuts on to the list.
function isKeyForControl(target, key) {
  if (target.matches("input[list]")) return true;
  if (target.matches("input[type=number]")) return ["arrowleft", "arrowright"].includes(key);
  if (target.matches("input[type=range]")) return ["arrowleft", "arrowright"].includes(key) && isInView(findView(target));
  return target.matches("button, select") && key === " ";
}

// Selects `view` for a pointer or one of its controls. If it is out of view, only scrolls to it, and returns false.
function activateCard(view, shouldFocus = true) {
  const wasInView = isInView(view);
  selectCard(view.index, { shouldScroll: !wasInView, shouldFocus });
  return wasInView;
}

function commitClass(input) {
  const view = findView(input), row = input.closest("li");
  if (input.value.trim()) {
    const changes = row ? { label: marks.resolveClass(input.value) } : takeTypedClass(view);
    marks.updateSpan(view.index, Number(row?.dataset.spanIndex ?? 0), changes);
  }
  view.render();
}

document.addEventListener("keydown", (event) => {
  const { target } = event, key = event.key?.toLowerCase();
  if (event.isComposing) return;
  if (key === "escape") views[cursor.index]?.cancelDrag();
  if (target.matches("input[list]") && ["enter", "escape"].includes(key)) {
    if (key === "escape") target.value = "";
    if (!activateCard(findView(target), false)) return;
    commitClass(target);
    selectCard(cursor.index);
    return;
  }
  const action = (event.shiftKey && shiftKeyBindings[key]) || keyBindings[key];
  if (!action || isKeyForControl(target, key) || event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z")) return;
  event.preventDefault();
  if (event.repeat && !/^(select|increase|decrease)/.test(action)) return;
  showMessage("");
  followScroll();
  const view = views[cursor.index];
  if (action in pageActions) pageActions[action]();
  else if (isInView(view)) cardActions[action](view, { isKey: true });
  else if (view) scrollToCard(view);
});

document.addEventListener("click", ({ target, detail }) => {
  const { action } = target.dataset, view = findView(target);
  // After a pointer click, Space must play the card, and not press the button again.
  const isPointer = detail > 0;
  if (action) showMessage("");
  if (action in pageActions) {
    pageActions[action]();
    if (isPointer) views[cursor.index]?.element.focus({ preventScroll: true });
  } else if (view && !target.closest(".spectrogram")) {
    if (activateCard(view, isPointer && !target.matches("input[list]"))) cardActions[action]?.(view, { target, isKey: false });
  }
});

document.addEventListener("pointerdown", (event) => {
  const view = event.target.closest(".spectrogram") && findView(event.target);
  if (!view || event.button || !event.isPrimary) return;
  selectCard(view.index);
  view.startDrag(event);
});

document.addEventListener("pointerup", ({ target }) => {
  const view = target.closest(".spectrogram") && findView(target);
  if (view?.finishDrag()) cardActions.togglePlayback(view);
});

document.addEventListener("focusin", ({ target }) => {
  const view = findView(target);
  if (view && view.index !== cursor.index) selectCard(view.index, { shouldFocus: false });
});

document.addEventListener("input", ({ target, inputType }) => {
  if (target.matches("header :is(select, input[type=number])")) {
    cursor.setFilters(Object.fromEntries(Object.entries(filterInputs).map(([name, input]) => [name, input.value])));
    renderList({ shouldFocus: target.matches("select") });
  }
  const isDatalistSelection = target.matches("input[list]") && [undefined, "insertReplacementText"].includes(inputType);
  if (isDatalistSelection && marks.listClasses().includes(target.value)) {
    commitClass(target);
    selectCard(findView(target).index);
  }
});

document.addEventListener("change", ({ target }) => target.matches("li input") && commitClass(target));

getElement("table-file").addEventListener("change", async ({ target }) => {
  const [file] = target.files;
  if (!file) return;
  const { matchedCount, rowCount } = importRows(marks, parseTable(await file.text()));
  showMessage(`${matchedCount} of the ${rowCount} rows of ${file.name} are marks of events on this page.`);
  target.value = "";
});

document.querySelector("main").addEventListener("wheel", (event) => {
  const view = event.ctrlKey && event.target.closest(".spectrogram") && findView(event.target);
  if (!view) return;
  event.preventDefault();
  view.zoom(2 ** clamp(-event.deltaY / 100, -1, 1), view.toSeconds(event));
}, { passive: false });

window.addEventListener("scroll", followScroll);
window.addEventListener("storage", ({ key }) => marks.reloadKey(key));
window.addEventListener("pageshow", renderControls); // After Back, a browser may have restored stale values.
window.addEventListener("beforeunload", (event) => {
  const hasUnsavedMarks = marks.markedCount + marks.addedCount > 0 && downloadedEntries !== JSON.stringify(marks.entries);
  if (hasUnsavedMarks && !getElement("storage-warning").hidden) event.preventDefault();
});

marks.onChange = (indices) => {
  for (const index of indices) views[index].render();
  renderControls();
};
const drawingObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    findView(target).setDrawn(isIntersecting)?.catch(() => showMessage("This browser cannot decode the audio, which is Ogg Vorbis."));
  }
}, { rootMargin: "300px" });

history.scrollRestoration = "manual";
document.querySelector("h1").textContent = document.title;
document.querySelector("main").append(...viewsByElement.keys());
for (const view of views) drawingObserver.observe(view.element);
renderNotice();
renderList();

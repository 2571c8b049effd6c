// The view of one card: its text, its spectrogram with zoom, and dragging on it.

const DEFAULT_VIEW_SECONDS = 3, MIN_VIEW_SECONDS = 0.1; // Of playback, which is slowed for ultrasound.
const MIN_DRAG_PIXELS = 5;
const HANDLE_PIXELS = { mouse: 8, pen: 12, touch: 22 };
const KIND_TEXTS = { missed: "missed", unmatched: "not in the reference", candidate: "under the threshold" };

const formatSeconds = (seconds) => seconds.toFixed(pageData.stepSeconds < 0.01 ? 3 : 2);
const formatSpan = (span) => (isPoint(span) ? `at ${span.onset.toFixed(3)} s` : `${formatSeconds(span.onset)} to ${formatSeconds(span.offset)} s`);
const cloneTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);

class CardView {
  element = cloneTemplate("card-template");
  #isDrawn = false;
  #drag = null;

  constructor(marks, index, colour) {
    const card = marks.cards[index], snippet = new Snippet(card.snippet);
    Object.assign(this, { marks, index, card, snippet, spectrogram: this.find("spectrogram"), labelInput: this.find("label-input") });
    const scoreText = card.kind !== "missed" && card.score !== null && `score ${formatScore(card.score)}`;
    this.find("label").textContent = card.label;
    this.find("score").textContent = [scoreText, KIND_TEXTS[card.kind]].filter(Boolean).join(", ");
    this.find("filename").textContent = card.file;
    this.element.style.setProperty("--class-colour", colour);
    this.element.classList.toggle("point", isPoint(card));
    snippet.renderFrequencyTicks(this.find("frequency-axis"));
    this.find("pan").addEventListener("input", ({ target }) => {
      const seconds = this.range.end - this.range.start;
      this.#setRange(snippet.start + seconds / 2 + target.value * (snippet.end - snippet.start - seconds), seconds);
    });
    this.spectrogram.addEventListener("pointermove", (event) => this.#movePointer(event));
    this.spectrogram.addEventListener("pointercancel", () => this.cancelDrag());
    this.#setRange((card.onset + card.offset) / 2, Math.max(DEFAULT_VIEW_SECONDS / snippet.slowdownFactor, 3 * (card.offset - card.onset)));
  }

  find(className) {
    return this.element.querySelector(`.${className}`);
  }

  // Only cards near the viewport hold decoded audio and pixels.
  setDrawn(isDrawn) {
    this.#isDrawn = isDrawn;
    const canvas = this.element.querySelector("canvas");
    if (isDrawn) return this.snippet.draw(canvas, this.range);
    canvas.width = canvas.height = 1;
    this.snippet.release();
  }

  // Divides the length of the view by `factor`, about `seconds`, or else about the event if that is in view.
  zoom(factor, seconds) {
    const { start, end } = this.range, [span] = this.marks.getSpans(this.index);
    const eventCentre = (span.onset + span.offset) / 2, viewCentre = (start + end) / 2;
    let centre = eventCentre >= start && eventCentre <= end ? eventCentre : viewCentre;
    if (seconds !== undefined) centre = seconds + (viewCentre - seconds) / factor;
    this.#setRange(centre, (end - start) / factor);
  }

  showPlayhead(seconds) {
    this.find("playhead").hidden = seconds === null;
    this.find("playhead").style.left = `${this.#toPercent(seconds)}%`;
    this.find("play").textContent = seconds === null ? "Play" : "Stop";
  }

  render() {
    const { mark, added } = this.marks.entries[this.index];
    const statusTexts = { confirmed: mark?.label === this.card.label ? "✓ right" : `→ ${mark?.label}`, rejected: "✗ wrong" };
    this.element.dataset.status = mark?.status ?? "";
    this.find("status").textContent = statusTexts[mark?.status] ?? "";
    this.#renderSpans(this.marks.getSpans(this.index));
    // Rows are reused, because replacing one would lose the focus, or a click in progress.
    const list = this.find("added-events");
    while (list.children.length > added.length) list.lastChild.remove();
    added.forEach((span, addedIndex) => {
      const row = list.children[addedIndex] ?? list.appendChild(cloneTemplate("added-template"));
      row.dataset.spanIndex = addedIndex + 1;
      row.querySelector("span").textContent = `Added: ${formatSpan(span)}`;
      row.querySelector("input").value = span.label;
    });
  }

  toSeconds({ clientX }) {
    const { left, width } = this.spectrogram.getBoundingClientRect();
    return this.range.start + clamp((clientX - left) / width, 0, 1) * (this.range.end - this.range.start);
  }

  startDrag(event) {
    this.spectrogram.setPointerCapture(event.pointerId);
    this.#drag = { startX: event.clientX, startSeconds: this.toSeconds(event), ...this.#findHandle(event) };
  }

  // Commits the drag. Returns whether it was only a click.
  finishDrag() {
    const drag = this.#drag;
    this.cancelDrag();
    if (drag?.span && drag.boundary) this.marks.updateSpan(this.index, drag.spanIndex, drag.span);
    else if (drag?.span && isPoint(drag.span) === isPoint(this.card)) this.marks.addSpan(this.index, drag.span);
    return Boolean(drag) && !drag.span;
  }

  cancelDrag() {
    this.#drag = null;
    this.#renderSpans(this.marks.getSpans(this.index));
  }

  #movePointer(event) {
    const drag = this.#drag;
    if (!drag) {
      this.spectrogram.style.cursor = this.#findHandle(event) ? "ew-resize" : "";
      return;
    }
    if (!drag.span && Math.abs(event.clientX - drag.startX) < MIN_DRAG_PIXELS) return;
    const spans = this.marks.getSpans(this.index), seconds = this.toSeconds(event);
    if (drag.boundary) {
      const span = spans[drag.spanIndex], time = span[drag.boundary] + seconds - drag.startSeconds;
      drag.span = { ...span, ...moveBoundary(span, drag.boundary, time, this.snippet, pageData.stepSeconds) };
    } else {
      const anchor = isPoint(this.card) ? seconds : drag.startSeconds;
      drag.span = { label: spans[0].label, onset: roundSeconds(Math.min(anchor, seconds)), offset: roundSeconds(Math.max(anchor, seconds)) };
    }
    spans[drag.spanIndex ?? spans.length] = drag.span;
    this.#renderSpans(spans);
  }

  // Returns the { spanIndex, boundary } that is nearest to the pointer, if any is within reach.
  #findHandle(event) {
    const pixelsPerSecond = this.spectrogram.clientWidth / (this.range.end - this.range.start), seconds = this.toSeconds(event);
    const handles = this.marks.getSpans(this.index).flatMap((span, spanIndex) =>
      ["onset", "offset"].map((boundary) => ({ spanIndex, boundary, pixels: Math.abs(span[boundary] - seconds) * pixelsPerSecond })),
    );
    const [nearest] = handles.sort((first, second) => first.pixels - second.pixels);
    return nearest.pixels <= (HANDLE_PIXELS[event.pointerType] ?? HANDLE_PIXELS.mouse) ? nearest : null;
  }

  #setRange(centre, requestedSeconds) {
    const { snippet } = this, snippetSeconds = snippet.end - snippet.start;
    const seconds = clamp(requestedSeconds, MIN_VIEW_SECONDS / snippet.slowdownFactor, snippetSeconds);
    const start = Math.max(Math.min(centre - seconds / 2, snippet.end - seconds), snippet.start);
    this.range = { start, end: start + seconds };
    this.find("start-time").textContent = `${formatSeconds(this.range.start)} s`;
    this.find("end-time").textContent = `${formatSeconds(this.range.end)} s`;
    const isWhole = seconds === snippetSeconds;
    Object.assign(this.find("pan"), { disabled: isWhole, value: isWhole ? 0.5 : (start - snippet.start) / (snippetSeconds - seconds) });
    this.render();
    if (this.#isDrawn) this.setDrawn(true);
  }

  #renderSpans(spans) {
    this.find("event-times").textContent = formatSpan(spans[0]);
    this.find("regions").replaceChildren(
      ...spans.map((span, spanIndex) => {
        const region = document.createElement("div"), left = this.#toPercent(span.onset);
        region.className = spanIndex ? "added-region" : "event-region";
        region.classList.toggle("marker", isPoint(span));
        Object.assign(region.style, { left: `${left}%`, width: `${this.#toPercent(span.offset) - left}%` });
        return region;
      }),
    );
  }

  #toPercent(seconds) {
    return (100 * (seconds - this.range.start)) / (this.range.end - this.range.start);
  }
}

// The page of `discover`. Each card has a decision: { name, isDismissed, excluded }, where `excluded` indexes its shown sounds.

const STORAGE_KEY = `keras-sed-discover-${pageData.id}`;
const COLUMNS = ["filename", "onset", "offset", "event_label", "status", "origin"];
const MIN_MARGIN_SECONDS = 0.01;

const select = (selector, parent = document) => parent.querySelector(selector);
const cloneTemplate = (id) => select(`#${id}`).content.firstElementChild.cloneNode(true);
const normalizeName = (name) => name.normalize("NFC").toLowerCase();
const player = new Player();
const state = { labelsAll: true, decisions: pageData.cards.map(() => ({ name: "", isDismissed: false, excluded: [] })) };
let isStorageBlocked = false, playingButton = null;

function accessStorage(action) {
  try {
    action(localStorage);
  } catch {
    isStorageBlocked = true;
  }
}

const loadState = () => accessStorage((storage) => Object.assign(state, JSON.parse(storage.getItem(STORAGE_KEY))));

function updateState(change) {
  change();
  accessStorage((storage) => storage.setItem(STORAGE_KEY, JSON.stringify(state)));
  renderState();
}

// Returns a map from each normalised class name to its first spelling.
function listClasses() {
  const classes = new Map();
  for (const { name, isDismissed } of state.decisions) {
    if (name && !isDismissed && !classes.has(normalizeName(name))) classes.set(normalizeName(name), name);
  }
  return classes;
}

// A sound is played with its quiet margins, and without its neighbours.
function getPlayedRange({ onset, offset, margins: [before, after], snippet }) {
  return { start: Math.max(onset - before, snippet.start), end: Math.min(offset + after, snippet.end) };
}

// Only audio that is on the page is ever rejected. A review table leaves everything else unknown.
function listRows() {
  const classes = listClasses(), rows = [];
  pageData.cards.forEach((card, cardIndex) => {
    const { name, isDismissed, excluded } = state.decisions[cardIndex];
    if (!name && !isDismissed) return;
    const label = isDismissed ? null : classes.get(normalizeName(name));
    const addRow = (sound, onset, offset, event_label, status, origin) =>
      rows.push({ filename: sound.file, onset: onset.toFixed(6), offset: offset.toFixed(6), event_label, status, origin });

    for (const sound of card.shown.filter((_, index) => !excluded.includes(index))) {
      const { onset, offset } = sound, { start, end } = getPlayedRange(sound);
      for (const other of classes.values()) if (other !== label) addRow(sound, start, end, other, "rejected", "shown");
      if (!label) continue;
      addRow(sound, onset, offset, label, "confirmed", "shown");
      // The quiet margins teach a model where the sound starts and ends.
      if (onset - start >= MIN_MARGIN_SECONDS) addRow(sound, start, onset, label, "rejected", "margin");
      if (end - offset >= MIN_MARGIN_SECONDS) addRow(sound, offset, end, label, "rejected", "margin");
    }
    if (label && state.labelsAll) for (const sound of card.others) addRow(sound, sound.onset, sound.offset, label, "confirmed", "cluster");
  });
  return rows;
}

function playSound(figure, onEnd = () => {}) {
  const { snippet, range } = figure, playhead = select(".playhead", figure);
  player.play(snippet, range, (seconds) => {
    playhead.hidden = seconds === null;
    if (seconds === null) onEnd();
    else playhead.style.left = `${(100 * (seconds - snippet.start)) / (snippet.end - snippet.start)}%`;
  });
}

function stopPlayback() {
  if (playingButton) playingButton.textContent = "Play";
  playingButton = null;
  player.stop();
}

function toggleSequence(button, figures) {
  const wasPlaying = button === playingButton;
  stopPlayback();
  if (wasPlaying) return;
  playingButton = button;
  button.textContent = "Stop";
  const playFrom = (index) => {
    if (playingButton !== button) return;
    if (index < figures.length) playSound(figures[index], () => playFrom(index + 1));
    else stopPlayback();
  };
  playFrom(0);
}

function createFigure(sound, soundIndex, cardIndex) {
  const figure = cloneTemplate("sound"), snippet = (figure.snippet = new Snippet(sound.snippet));
  figure.range = getPlayedRange(sound);
  const toPercent = (seconds) => `${(100 * seconds) / (snippet.end - snippet.start)}%`;
  Object.assign(select(".region", figure).style, { left: toPercent(sound.onset - snippet.start), width: toPercent(sound.offset - sound.onset) });
  select("label span", figure).textContent = `${(sound.offset - sound.onset).toPrecision(2)} s`;
  const button = select("button", figure);
  button.title = button.ariaLabel = `Play ${sound.file} at ${sound.onset.toFixed(2)} s`;
  button.onclick = () => {
    stopPlayback();
    playSound(figure);
  };
  select("input", figure).onchange = ({ target }) =>
    updateState(() => {
      const decision = state.decisions[cardIndex];
      decision.excluded = decision.excluded.filter((index) => index !== soundIndex).concat(target.checked ? [] : [soundIndex]);
    });
  return figure;
}

function createArticle(card, cardIndex) {
  const article = cloneTemplate("card"), sounds = [...card.shown, ...card.others], nameInput = select(".name", article);
  const figures = card.shown.map((sound, soundIndex) => createFigure(sound, soundIndex, cardIndex));
  const recordingCount = new Set(sounds.map((sound) => sound.file)).size;
  select("h2", article).textContent = card.title;
  select(".details", article).textContent = card.isQuiet
    ? "Dismiss these to give the model examples of background"
    : `${sounds.length} ${sounds.length > 1 ? "sounds" : "sound"} in ${recordingCount} ${recordingCount > 1 ? "recordings" : "recording"}`;
  select(".sounds", article).append(...figures);
  figures[0].snippet.renderFrequencyTicks(select(".frequency-axis", article));
  select(".play", article).onclick = ({ target }) => toggleSequence(target, figures);
  select(".dismiss", article).onclick = () => updateState(() => (state.decisions[cardIndex].isDismissed = !state.decisions[cardIndex].isDismissed));
  Object.assign(nameInput, { hidden: card.isQuiet, ariaLabel: `Class of ${card.title}` });
  nameInput.oninput = () => updateState(() => (state.decisions[cardIndex].name = nameInput.value.replace(/\s+/g, " ").trim()));
  return article;
}

function renderState() {
  articles.forEach((article, cardIndex) => {
    const { name, isDismissed, excluded } = state.decisions[cardIndex], nameInput = select(".name", article);
    article.dataset.state = isDismissed ? "dismissed" : name ? "named" : "";
    if (nameInput !== document.activeElement || !document.hasFocus()) nameInput.value = name;
    nameInput.disabled = isDismissed;
    Object.assign(select(".dismiss", article), { ariaPressed: String(isDismissed), textContent: isDismissed ? "Dismissed" : "Dismiss" });
    article.querySelectorAll("figure input").forEach((checkbox, index) => (checkbox.checked = !excluded.includes(index)));
  });
  const countArticles = (value) => articles.filter((article) => article.dataset.state === value).length;
  select("#progress").textContent = `${countArticles("named")} named, ${countArticles("dismissed")} dismissed, ${countArticles("")} left`;
  select("#label-all").checked = state.labelsAll;
  select("#notice").textContent = isStorageBlocked ? "This browser blocks storage. Download the labels before you close the page." : "";
}

const articles = pageData.cards.map(createArticle);
const drawingObserver = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    drawingObserver.unobserve(target);
    for (const figure of target.querySelectorAll("figure")) figure.snippet.draw(select("canvas", figure), figure.snippet, 160);
  }
}, { rootMargin: "400px" });
select("main").append(...articles);
articles.forEach((article) => drawingObserver.observe(article));

select("main").addEventListener("change", () => select("#class-names").replaceChildren(...[...listClasses().values()].map((name) => new Option(name))));
select("#label-all").onchange = ({ target }) => updateState(() => (state.labelsAll = target.checked));
select("#download").onclick = () => {
  if (listClasses().size) downloadTable(pageData.downloadName, COLUMNS, listRows());
  else select("#notice").textContent = "Name at least one cluster first.";
};
addEventListener("storage", () => {
  loadState();
  renderState();
});
loadState();
renderState();

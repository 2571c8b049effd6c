"""The review page in real browsers, opened from a file."""

import csv
import json
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

import keras_sed
from keras_sed import Event, EventTable, labels

pytestmark = pytest.mark.slow

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format-1"
CLASSES = ("beep", "buzz", "owl")
EVENTS = [
    Event(3 + 2 * index, 3.5 + 2 * index, CLASSES[index % 3], 0.998 - index / 40, "a.wav")
    for index in range(18)
]
# The indices of the cards that a person can see: the middle of the spectrogram is on top.
LIST_VISIBLE_CARDS = """() => [...document.querySelectorAll("article")].flatMap((card, index) => {
    const spectrogram = card.querySelector(".spectrogram");
    const box = spectrogram.getBoundingClientRect();
    const element = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
    return spectrogram.contains(element) ? [index] : [];
})"""
GET_CURRENT_CARD = """() => [...document.querySelectorAll("article")].findIndex(
    (card) => card.ariaCurrent)"""


@pytest.fixture(scope="module")
def audio_path(tmp_path_factory):
    """Noise, with a tone of 3 kHz at each of `EVENTS`."""
    times = np.arange(42 * 16_000) / 16_000
    tones = np.sin(2 * np.pi * 3000 * times) * ((times > 3) & ((times - 1) % 2 < 0.5))
    path = tmp_path_factory.mktemp("audio") / "a.wav"
    soundfile.write(
        path, 0.1 * tones + np.random.default_rng(0).normal(0, 0.02, len(times)), 16_000
    )
    return path


@pytest.fixture(scope="module")
def page_path(audio_path):
    path = audio_path.with_name("monday.html")
    keras_sed.review(None, audio_path, path, events=EventTable(EVENTS))
    return path


@pytest.fixture
def page(open_page, page_path, device):
    return open_page(page_path)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def wait_for_frames(page):
    page.evaluate("() => new Promise((f) => requestAnimationFrame(() => requestAnimationFrame(f)))")


def scroll_by(page, pixels):
    page.evaluate("pixels => scrollBy(0, pixels)", pixels)
    wait_for_frames(page)


def get_card(page, index):
    return page.locator("article").nth(index)


def get_statuses(page):
    texts = page.locator("article .status").all_text_contents()
    return {index: text for index, text in enumerate(texts) if text}


def download_table(page):
    with page.expect_download() as download_info:
        page.click("#download")
    return download_info.value.path()


def parse_marks(text):
    return [
        (float(row["onset"]), float(row["offset"]), row["event_label"], row["status"])
        for row in csv.DictReader(text.splitlines(), delimiter="\t")
    ]


def download_marks(page):
    return parse_marks(download_table(page).read_text())


def make_mark(index, status, label=None, shift_seconds=0):
    event = EVENTS[index]
    return round(event.onset + shift_seconds, 6), event.offset, label or event.label, status


def drag_between(page, device, index, start_seconds, end_seconds):
    """Drag across a card's spectrogram, with the mouse or with a finger."""
    card = get_card(page, index)
    box = card.locator(".spectrogram").bounding_box()
    first, last = (
        float(card.locator(name).text_content().split()[0]) for name in (".start-time", ".end-time")
    )
    times = np.linspace(start_seconds, end_seconds, 4)
    y = box["y"] + box["height"] / 2
    positions = (box["x"] + box["width"] * (times - first) / (last - first)).tolist()
    if device == "desktop":
        page.mouse.move(positions[0], y)
        page.mouse.down()
        page.mouse.move(positions[-1], y, steps=3)
        page.mouse.up()
        return
    session = page.context.new_cdp_session(page)
    for step, x in enumerate(positions):
        touch = {"type": "touchMove" if step else "touchStart", "touchPoints": [{"x": x, "y": y}]}
        session.send("Input.dispatchTouchEvent", touch)
    wait_for_frames(page)
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    wait_for_frames(page)


MAIN_PATH_KEYS = (*"yncCat", "Enter", "y", "ArrowRight", *"jykuz")
MAIN_PATH_MARKS = [
    make_mark(0, "confirmed"),
    make_mark(1, "rejected"),
    make_mark(2, "rejected"),
    make_mark(2, "confirmed", "Cat"),
    make_mark(3, "confirmed", shift_seconds=0.01),
    make_mark(4, "confirmed"),
]


def test_main_path_in_chromium(page):
    press_keys(page, *MAIN_PATH_KEYS)
    page.reload()
    expect(page.locator("#card-count")).to_have_text("18 shown, 5 marked")
    assert download_marks(page) == MAIN_PATH_MARKS


def test_main_path_in_firefox(firefox, page_path):
    firefox.send("Navigate", url=page_path.as_uri())
    firefox.find_element("canvas:not([width='1'])")
    firefox.press_keys(*MAIN_PATH_KEYS)
    firefox.send("Refresh")
    firefox.send("ElementClick", id=firefox.find_element("#download"))
    assert parse_marks(firefox.read_download("monday-review.tsv")) == MAIN_PATH_MARKS


def test_a_filter_moves_the_cursor_to_its_first_card_and_releases_the_keys(page):
    page.select_option("#class-filter", "beep")
    press_keys(page, *"y" * 6)
    page.focus("#class-filter")
    page.select_option("#class-filter", "buzz")
    press_keys(page, "n", "ArrowDown", "y")
    page.locator("#kind-filter").evaluate("select => select.focus({ preventScroll: true })")
    press_keys(page, "ArrowDown", "n")
    expected = dict.fromkeys([*range(0, 18, 3), 7], "✓ right") | {1: "✗ wrong", 13: "✗ wrong"}
    assert get_statuses(page) == expected
    assert (page.input_value("#class-filter"), page.input_value("#kind-filter")) == ("buzz", "")


def test_reload_keeps_the_cursor_and_the_filters(page):
    page.fill("#min-score", "0.6")
    press_keys(page, "y", *"j" * 11)
    page.reload()
    assert 12 in page.evaluate(LIST_VISIBLE_CARDS)
    press_keys(page, "n")
    assert get_statuses(page) == {0: "✓ right", 12: "✗ wrong"}
    assert page.input_value("#min-score") == "0.6"
    assert page.locator("article:visible").count() == 17


def test_the_cursor_follows_the_wheel(page):
    press_keys(page, "y", "k")
    page.mouse.move(200, 400)
    page.mouse.wheel(0, 2000)
    page.wait_for_function("() => scrollY >= 2000")
    wait_for_frames(page)
    visible_indices = page.evaluate(LIST_VISIBLE_CARDS)
    press_keys(page, "n")
    statuses = get_statuses(page)
    assert statuses.pop(0) == "✓ right"
    assert len(statuses) == 1
    assert set(statuses) <= set(visible_indices)


def test_double_tap_held_key_and_end_of_list_give_one_mark(page, device):
    button = get_card(page, 0).get_by_text("Wrong")
    button.scroll_into_view_if_needed()
    box = button.bounding_box()
    for _ in range(2):
        (page.touchscreen.tap if device == "phone" else page.mouse.click)(
            box["x"] + 9, box["y"] + 9
        )
    assert get_statuses(page) == {0: "✗ wrong"}

    page.select_option("#class-filter", "owl")
    for _ in range(4):  # Each further call is an automatic repeat.
        page.keyboard.down("y")
    page.keyboard.up("y")
    press_keys(page, *"j" * 4, "n", "y", "y")
    assert get_statuses(page) == {0: "✗ wrong", 2: "✓ right", 17: "✗ wrong"}


def test_a_button_of_a_hidden_spectrogram_only_scrolls_to_it(page):
    card = get_card(page, 8)
    card.locator("figcaption").evaluate("element => element.scrollIntoView()")
    wait_for_frames(page)
    card.locator("figcaption").evaluate("element => element.scrollIntoView()")
    box = card.get_by_text("Wrong").bounding_box()
    assert 8 not in page.evaluate(LIST_VISIBLE_CARDS)
    page.mouse.click(box["x"] + 9, box["y"] + 20)
    assert get_statuses(page) == {}
    assert 8 in page.evaluate(LIST_VISIBLE_CARDS)


def test_a_corrected_class_survives_later_edits_and_is_offered_again(page):
    press_keys(page, *"cCat", "Enter", "ArrowLeft")
    assert get_statuses(page) == {0: "→ Cat"}
    press_keys(page, "j", "k", "ArrowLeft", "y")
    get_card(page, 1).locator(".label-input").fill("cat")
    get_card(page, 1).get_by_text("Right").click()
    assert download_marks(page) == [
        make_mark(0, "rejected"),
        make_mark(0, "confirmed", "Cat", shift_seconds=-0.02),
        make_mark(1, "rejected"),
        make_mark(1, "confirmed", "Cat"),
    ]
    page.reload()
    assert page.locator("#class-names option").all_text_contents() == [*CLASSES, "Cat"]
    page.select_option("#class-filter", "Cat")
    assert page.locator("article:visible").count() == 2


def test_score_filter_uses_the_displayed_scores(page):
    page.fill("#min-score", "1")
    assert page.locator("article:visible .score").all_text_contents() == ["score 1.00"]


def test_pages_have_their_own_marks_titles_and_filters(page, open_page, audio_path, tmp_path):
    other_path = tmp_path / "monday.html"
    keras_sed.review(None, audio_path, other_path, events=EventTable(EVENTS), threshold=0.8)
    press_keys(page, "y")
    page.select_option("#class-filter", "beep")
    assert page.title() == "monday: review of 18 events"
    open_page(other_path)
    assert (get_statuses(page), page.title()) == ({}, "monday: review of 8 events")
    press_keys(page, "n", "k", "u")
    page.go_back()
    assert get_statuses(page) == {0: "✓ right"}
    assert page.input_value("#class-filter") == "beep"
    assert set(page.locator("article:visible .label").all_text_contents()) == {"beep"}
    with page.expect_download() as download_info:
        page.click("#download")
    assert download_info.value.suggested_filename == "monday-review.tsv"


def test_controls_are_large_and_download_is_always_on_screen(page):
    scroll_by(page, 2000)
    expect(page.locator("#download")).to_be_in_viewport(ratio=1)
    sizes = page.locator("button:visible").evaluate_all(
        "buttons => buttons.flatMap((button) => [button.offsetWidth, button.offsetHeight])"
    )
    assert min(sizes) >= (44 if page.viewport_size["width"] < 500 else 36)
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def test_dragging_adding_and_undoing(page, device):
    drag_between(page, device, 0, 3.0, 2.7)
    drag_between(page, device, 0, 4.4, 4.0)
    get_card(page, 0).locator("li input").fill("OWL")
    press_keys(page, "Enter")
    onset, added_onset, added_offset = (pytest.approx(time, abs=0.02) for time in (2.7, 4, 4.4))
    expected = [(onset, 3.5, "beep", "confirmed"), (added_onset, added_offset, "owl", "confirmed")]
    assert download_marks(page) == expected

    get_card(page, 0).get_by_text("Remove").click()
    page.click("#clear")
    page.reload()
    page.select_option("#class-filter", "buzz")
    press_keys(page, "z", "Control+z")
    assert 0 in page.evaluate(LIST_VISIBLE_CARDS)
    assert download_marks(page) == expected
    for _ in range(3):
        page.click("#undo")
    expect(page.locator("#download")).to_be_disabled()
    press_keys(page, *["Shift+Z"] * 3)
    assert download_marks(page) == expected


def test_a_point_is_one_marker(open_page, audio_path, device, tmp_path):
    events = EventTable([Event(3.123456, 3.123456, "click", 0.9, "a.wav")])
    keras_sed.review(None, audio_path, tmp_path / "a.html", events=events)
    page = open_page(tmp_path / "a.html")
    assert page.text_content(".event-times") == "at 3.123 s"
    assert page.locator(".event-region").bounding_box()["width"] == 2
    press_keys(page, "ArrowRight", "Shift+ArrowRight")
    assert download_marks(page) == [(3.143456, 3.143456, "click", "confirmed")]
    drag_between(page, device, 0, 3.143, 3.6)
    drag_between(page, device, 0, 2.0, 2.4)
    onsets, offsets, *_ = zip(*download_marks(page), strict=True)
    assert onsets == offsets == pytest.approx((3.6, 2.4), abs=0.02)


def test_spectrogram_shows_a_tone_at_its_tick_over_dark_noise(page):
    card = get_card(page, 0)
    canvas = card.locator("canvas")
    expect(canvas).not_to_have_attribute("width", "1")
    height, red_values = canvas.evaluate(
        """(canvas) => {
            const context = canvas.getContext("2d");
            const { data } = context.getImageData(0, 0, canvas.width, canvas.height);
            return [canvas.height, data.filter((_, index) => index % 4 === 0).join(" ")];
        }"""
    )
    brightness = np.array(red_values.split(), float).reshape(height, -1) / 255
    assert np.median(brightness) < 0.15
    row = (brightness > 0.8).sum(1).argmax()
    assert 8000 * (1 - row / height) == pytest.approx(3000, abs=80)
    times = 1.75 + 3 * np.flatnonzero(brightness[row] > 0.8) / brightness.shape[1]
    assert (times[0], times[-1]) == pytest.approx((3, 3.5), abs=0.03)
    box = canvas.bounding_box()
    tick = card.locator(".frequency-axis span", has_text="4").bounding_box()
    assert tick["y"] + tick["height"] / 2 == pytest.approx(box["y"] + box["height"] / 2, abs=1)


def test_zoom_loop_and_slow_playback(open_page, page_path, device):
    record_sources = """const start = AudioBufferSourceNode.prototype.start;
        AudioBufferSourceNode.prototype.start = function (...times) {
            window.lastSource = [this.loop, this.playbackRate.value, this.loopStart, this.loopEnd];
            start.apply(this, times);
        };"""
    page = open_page(page_path, record_sources)
    card = get_card(page, 0)
    press_keys(page, "-")
    assert card.locator("figcaption span").all_text_contents()[::2] == ["1.00 s", "5.50 s"]
    card.get_by_label("Zoom in").click()
    press_keys(page, "+", "+", "Space")
    expect(card.locator(".playhead")).to_have_attribute("style", re.compile(r"left: [1-9]"))
    expect(card.locator(".play")).to_have_text("Play")
    press_keys(page, "l", "s", "Space")
    page.wait_for_function("() => lastSource[0]")
    assert page.evaluate("lastSource") == pytest.approx([True, 0.5, 1.96875, 2.53125])
    press_keys(page, "Space")
    expect(card.locator(".playhead")).to_be_hidden()


def test_random_walk_downloads_exactly_the_marks_made_on_visible_cards(page, device):
    rng, marks, history, finished_index = random.Random(device), {}, [], None
    steps = [*"yyyynnnjjkuz", "scroll", "scroll", "scroll", "filter", "filter", "reload"]
    for step in rng.choices(steps, k=120):
        index = page.evaluate(GET_CURRENT_CARD)
        finished_index = index if index == finished_index else None
        if step == "scroll":
            scroll_by(page, rng.randint(-1500, 1500))
        elif step == "reload":
            page.reload()
        elif step == "filter":
            name, values = rng.choice([("class", CLASSES), ("kind", ["unmarked"])])
            page.select_option(f"#{name}-filter", rng.choice(["", *values]))
            finished_index = None
        else:
            new_marks = dict(marks)
            if step in "ynu" and index >= 0:
                assert index in page.evaluate(LIST_VISIBLE_CARDS)
                if step == "u":
                    new_marks.pop(index, None)
                elif finished_index is None:
                    new_marks[index] = "confirmed" if step == "y" else "rejected"
            press_keys(page, step)
            if step == "z" and not history:
                continue
            if step == "z":
                new_marks = history.pop()
            elif new_marks != marks:
                history.append(marks)
            marks, finished_index = new_marks, index if step in "yn" else None
    assert len(marks) > 5
    assert download_marks(page) == [make_mark(*item) for item in sorted(marks.items())]


@pytest.mark.parametrize(
    "init_script",
    [
        """for (const name of ["localStorage", "sessionStorage"]) Object.defineProperty(
            window, name, { get() { throw new DOMException("Denied", "SecurityError"); } });""",
        "Storage.prototype.setItem = () => { throw new DOMException('', 'QuotaExceededError'); }",
    ],
    ids=["blocked", "full"],
)
def test_unavailable_storage_is_reported_and_loses_no_download(open_page, page_path, init_script):
    page = open_page(page_path, init_script)
    press_keys(page, *"yjnnz")
    expect(page.locator("#storage-warning")).to_be_in_viewport()
    can_leave = "dispatchEvent(new Event('beforeunload', { cancelable: true }))"
    assert not page.evaluate(can_leave)
    assert download_marks(page) == [make_mark(0, "confirmed"), make_mark(2, "rejected")]
    assert page.evaluate(can_leave)


def test_a_downloaded_table_opens_again_and_records_the_sampling(open_page, audio_path, tmp_path):
    keras_sed.review(None, audio_path, tmp_path / "a.html", events=EventTable(EVENTS), limit=6)
    page = open_page(tmp_path / "a.html")
    assert "a sample of 6 of 18 events" in page.text_content("#notice")
    drag_between(page, "desktop", 0, 2.0, 2.4)
    press_keys(page, "ArrowLeft", *"ync", *'="a', "Enter")
    path = download_table(page).rename(tmp_path / "review.tsv")
    assert [line.split("\t")[4:] for line in path.read_text().splitlines()] == [
        ["status", "score", "origin", "order", "stratum_size", "sample_size"],
        ["confirmed", "0.998", "detected", "sample", "6", "2"],
        ["confirmed", "", "added", "", "", ""],
        ["rejected", "0.973", "detected", "sample", "6", "2"],
        ["rejected", "0.948", "detected", "sample", "6", "2"],
        ["confirmed", "", "relabelled", "", "", ""],
    ]
    table = labels.read(path)
    assert [event.label for event in (*table, *table.rejected)] == [
        "beep",
        "beep",
        '="a',
        *CLASSES[1:],
    ]
    comma_path = tmp_path / "decimal-commas.tsv"
    comma_path.write_text(re.sub(r"(?<=\d)\.(?=\d)", ",", path.read_text()))
    for table_path in (path, comma_path):
        page.click("#clear")
        page.set_input_files("#table-file", table_path)
        expect(page.locator("#message")).to_contain_text(f"5 of the 5 rows of {table_path.name}")
        assert download_table(page).read_text() == path.read_text()


def test_a_table_of_version_0_1_0_opens(open_page, page_path, write_table):
    rows = [
        make_mark(0, "confirmed", shift_seconds=0.1),
        make_mark(1, "rejected"),
        make_mark(2, "confirmed"),
        make_mark(3, "rejected"),
        make_mark(3, "confirmed", "Cat"),
    ]
    header = "filename", "onset", "offset", "event_label", "status"
    path = write_table(*(("a.wav", *row) for row in rows), ("b.wav", *rows[0]), header=header)
    page = open_page(page_path)
    page.set_input_files("#table-file", path)
    expect(page.locator("#message")).to_contain_text("5 of the 6 rows")
    assert get_statuses(page) == {0: "✓ right", 1: "✗ wrong", 2: "✓ right", 3: "→ Cat"}
    assert download_marks(page) == rows


def test_marks_that_version_0_1_0_stored_are_copied_once(open_page, tmp_path):
    events = EventTable([Event(0.5, 1.0, "beep", 0.9, "sound.flac")])
    keras_sed.review(FORMAT_1 / "edge", FORMAT_1 / "sound.flac", tmp_path / "a.html", events=events)
    key = "keras-sed 5e5e4f22489176db665e"  # From that version's page of this event.
    value = json.dumps({"status": "confirmed", "label": "owl", "onset": 0.4, "offset": 1})
    page = open_page(tmp_path / "a.html")
    page.evaluate("([key, value]) => localStorage.setItem(key, value)", [key, value])
    page.reload()
    assert "from an earlier page" in page.text_content("#message")
    assert download_marks(page) == [(0.5, 1, "beep", "rejected"), (0.4, 1, "owl", "confirmed")]
    press_keys(page, "u")
    page.reload()
    assert get_statuses(page) == {}
    assert page.evaluate("key => localStorage.getItem(key)", key) == value


def test_markup_and_formulas_are_escaped(open_page, write_audio, tmp_path):
    name, label = '=<img src=x onerror=alert(1)>"$css.wav', "@</script><b>$page_data</b><!--"
    events, path = EventTable([Event(0.2, 0.6, label, 0.9, name)]), tmp_path / "<b>&amp;.html"
    keras_sed.review(None, write_audio(name), path, events=events)
    page = open_page(path)
    texts = [page.text_content(f"article .{field}") for field in ("filename", "label")]
    assert texts == [name, label]
    assert page.title().startswith("<b>&amp;")
    assert page.locator("img, b").count() == 0
    page.fill(".label-input", "half typ")
    page.click(".play")
    assert get_statuses(page) == {}
    page.press(".label-input", "Escape")
    page.click("[data-action=confirmEvent]")
    assert download_marks(page)[0][2] == f"'{label}"
    table_path = download_table(page).rename(tmp_path / "a.tsv")
    assert [(event.filename, event.label) for event in labels.read(table_path)] == [(name, label)]


def test_large_archive_is_sampled_and_filtered(open_page, write_audio, tmp_path):
    scores = np.linspace(0.5, 1, 10_000).tolist()
    events = [
        Event(1, 1.5, "beep" if index % 2000 else "buzz", score, "a.wav")
        for index, score in enumerate(scores)
    ]
    reference = EventTable(
        [Event(1, 1.2, "beep", filename="a.wav"), Event(3, 4, "owl", filename="a.wav")]
    )
    options = {"events": EventTable(events), "reference": reference, "limit": 26}
    summary = keras_sed.review(None, write_audio("a.wav", 5.0), tmp_path / "a.html", **options)
    assert (summary.shown_count, summary.total_count) == (26, 10_001)
    page = open_page(tmp_path / "a.html")
    assert "a sample of 26 of 10,001 events" in page.text_content("#notice")

    def count_visible_labels():
        return Counter(page.locator("article:visible .label").all_text_contents())

    assert count_visible_labels() == {"beep": 20, "buzz": 5, "owl": 1}
    for kind, expected in (
        ("missed", {"owl": 1}),
        ("unmatched", {"buzz": 5}),
        ("", count_visible_labels()),
    ):
        page.select_option("#kind-filter", kind)
        assert count_visible_labels() == expected
    page.select_option("#class-filter", "beep")
    page.fill("#min-score", "0.75")
    assert count_visible_labels() == {"beep": 10}


@pytest.mark.xdist_group("compact")
def test_downloaded_marks_train_a_model(run_cli, open_page, get_model, scenes, tmp_path):
    out, audio = tmp_path / "page.html", scenes / "audio"
    assert run_cli("review", get_model("compact", "edge"), audio, "--out", out)[0] == 0
    page, detector = open_page(out), keras_sed.load(get_model("compact", "edge"))
    detections = detector.detect(audio)
    expect(page.locator("article")).to_have_count(len(detections))
    press_keys(page, *"yncOwl", "Enter", "j", "ArrowRight", "Shift+ArrowLeft")
    table = download_table(page).rename(tmp_path / "review.tsv")
    moved_event, step = labels.read(table)[-1], detector.hop_seconds
    expected_times = detections[3].onset + step, detections[3].offset - step
    assert (moved_event.onset, moved_event.offset) == pytest.approx(expected_times, abs=1e-6)
    rejection = detections[0].filename, detections[0].onset, detections[0].offset, "Owl", "rejected"
    table.write_text(table.read_text() + "\t".join(map(str, (*rejection, *[""] * 5))) + "\n")

    options = "--from", get_model("compact"), "--epochs", 1, "--set", "mixtures_per_epoch=320"
    status, _, stderr = run_cli(
        "train", "--table", f"{table}={audio}", *options, "--out", tmp_path / "m"
    )
    assert status == 0, stderr
    fine_tuned_detector = keras_sed.load(tmp_path / "m")
    assert fine_tuned_detector.classes == (*detector.classes, "Owl")
    # Fine-tuning on five marks must not make the model forget its classes.
    report = keras_sed.evaluate(
        scenes / "labels.tsv", fine_tuned_detector, audio=audio, classes=detector.classes
    )
    assert report.segment.micro.f1 > 0.8

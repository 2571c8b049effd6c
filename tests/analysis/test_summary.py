"""`summarize` against an independent pandas calculation, and on every kind of table."""

import io
import json
import wave

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import keras_sed
from keras_sed import Event, EventTable, InputError, labels
from keras_sed.analysis import event_store

CLASSES = ["frog", "owl"]
# Name, start, seconds and recorder. Berlin's clocks changed on 31 March and 27 October.
SURVEY = [
    ("north/20240330_224000Z.wav", "2024-03-30T22:40:00Z", 5400, "north"),
    ("north/20240330_235000Z.wav", "2024-03-30T23:50:00Z", 6000, "north"),
    ("north/20240331_000000Z.wav", "2024-03-31T00:00:00Z", 300, "north"),
    ("north/20241026_233000Z.wav", "2024-10-26T23:30:00Z", 10_000, "north"),
    ("south/Data/A_20240330T233000+0530.wav", "2024-03-30T23:30:00+05:30", 4000, "A"),
    ("south/Data/B_20240330T233000+0530.wav", "2024-03-30T23:30:00+05:30", 4000, "B"),
    ("south/Data/B_20240330T133000-0500.wav", "2024-03-30T13:30:00-05:00", 3000, "B"),
    ("south/Data/C_20240331_235959.wav", "2024-03-31T23:59:59-03:00", 2, "C"),
]


def write_silence(path, seconds):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 1, 1000, 0, "NONE", ""))
        file.writeframes(bytes(round(seconds * 1000)))


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """The audio directory and its events, in whole seconds. Some are points; one file has none."""
    root, rng, events = tmp_path_factory.mktemp("survey"), np.random.default_rng(0), []
    for name, _, seconds, _ in SURVEY:
        write_silence(root / "cards" / name, seconds)
        for onset in [0, 1200, *rng.integers(0, seconds, 40).tolist()] if seconds > 2000 else []:
            offset = min(onset + int(rng.choice([0, 3, 700])), seconds)
            events.append(Event(onset, offset, str(rng.choice(CLASSES)), 0.5, name))
    labels.write(EventTable(events, [row[0] for row in SURVEY]), root / "events.tsv")
    return root


def summarize_with_pandas(table_path, by, output_zone, keep_overlaps):
    """Expand recordings and events to one row per second, and count those rows."""
    frames = []
    for name, start, seconds, recorder in SURVEY:
        times = pd.date_range(pd.Timestamp(start), periods=seconds, freq="s")
        local_times = (times.tz_convert(output_zone) if output_zone else times).tz_localize(None)
        columns = {"file": name, "directory": name.split("/")[0], "recorder": recorder}
        columns |= {"second": range(seconds), "utc": times.tz_convert("UTC")}
        frames.append(
            pd.DataFrame(columns | {"day": local_times.normalize(), "hour": local_times.hour})
        )
    seconds = pd.concat(frames)
    if not keep_overlaps and "file" not in by:
        seconds = seconds.drop_duplicates(["recorder", "utc"])
    events = pd.read_csv(table_path, sep="\t").dropna().rename(columns={"filename": "file"})
    onsets = events.assign(second=events.onset.astype(int))
    covered = events.assign(
        second=[range(int(row.onset), int(row.offset)) for row in events.itertuples()]
    )
    covered = covered.explode("second").dropna().astype({"second": int})
    keys = [*by, "event_label"]
    result = seconds.groupby(by).size().rename("recorded_seconds").reset_index()
    result = result.merge(pd.DataFrame({"event_label": CLASSES}), how="cross").set_index(keys)
    for column, rows in ("event_count", onsets), ("event_seconds", covered):
        result[column] = rows.merge(seconds, on=["file", "second"]).groupby(keys).size()
    result = result.fillna(0).reset_index()
    result["present"] = (result.event_count + result.event_seconds > 0).astype(int)
    return result[[*keys, "event_count", "event_seconds", "recorded_seconds", "present"]]


@pytest.mark.parametrize(
    ("by", "output_zone", "keep_overlaps"),
    [
        (["directory", "day", "hour"], "Europe/Berlin", False),
        (["day", "hour"], "Asia/Kathmandu", True),
        (["directory", "hour"], None, False),
        (["day"], "-07:00", False),
        (["file", "hour"], "UTC", False),
        (["directory"], None, False),
    ],
)
def test_totals_match_pandas(survey, monkeypatch, by, output_zone, keep_overlaps):
    monkeypatch.setattr(event_store, "_CHUNK_BYTES", 3000)
    options = {"output_zone": output_zone, "keep_overlaps": keep_overlaps}
    actual = keras_sed.summarize(
        survey / "events.tsv", survey / "cards", by, depth=1, zone="-03:00", **options
    )
    expected = summarize_with_pandas(survey / "events.tsv", by, **options)
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False)


def test_daylight_saving_skips_one_hour_and_doubles_another(survey):
    table = keras_sed.summarize(
        survey / "events.tsv", survey / "cards", "day,hour", zone="UTC", output_zone="Europe/Berlin"
    )
    second_hours = table[table.hour == 2]
    assert set(zip(second_hours.day.astype(str), second_hours.recorded_seconds, strict=True)) == {
        ("2024-10-27", 7200),
        ("2024-04-01", 1),
    }


@pytest.mark.parametrize("format", ["csv", "jsonl", "audacity", "raven"])
def test_every_output_format_gives_the_same_summary(survey, tmp_path, format):
    labels.write(labels.read(survey / "events.tsv"), tmp_path / "events", format)
    actual, expected = (
        keras_sed.summarize(path, survey / "cards", ["file", "hour"])
        for path in (tmp_path / "events", survey / "events.tsv")
    )
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize("line_ending", ["\r", "\r\n"])
def test_other_line_endings_give_the_same_summary(survey, tmp_path, line_ending):
    (tmp_path / "events.tsv").write_text((survey / "events.tsv").read_text(), newline=line_ending)
    actual, expected = (keras_sed.summarize(path / "events.tsv") for path in (tmp_path, survey))
    pd.testing.assert_frame_equal(actual, expected)


def test_chunks_do_not_split_quoted_names(tmp_path, monkeypatch):
    monkeypatch.setattr(event_store, "_CHUNK_BYTES", 50)
    names = ['a\n"b"\n.wav', "é,\t.wav", "=c.wav"]
    events = [Event(1, 2, "owl", 0.5, name) for name in names * 9]
    labels.write(EventTable(events), tmp_path / "events.csv")
    table = keras_sed.summarize(tmp_path / "events.csv", by="file")
    assert dict(zip(table.file, table.event_count, strict=True)) == dict.fromkeys(names, 9)
    assert table.recorded_seconds.isna().all()


def test_recordings_without_results_are_named_and_are_not_effort(tmp_path, write_table, run_cli):
    for name in ("busy", "quiet", "unseen"):
        write_silence(tmp_path / f"audio/{name}.wav", 10)
    (tmp_path / "audio/damaged.wav").write_bytes(b"RIFF")
    rows = [(name, 1, 3, "owl") for name in ("busy.wav", "damaged.wav", "deleted.wav")]
    write_table(*rows, ("busy.wav", 11, 12, "owl"), ("quiet.wav", "", "", ""))
    arguments = "summarize", tmp_path / "labels.tsv", "--audio", tmp_path / "audio"

    status, stdout, stderr = run_cli(*arguments)
    assert (status, stdout.splitlines()[1:]) == (1, ["owl\t1\t2.0000\t20.0000\t1"])
    assert all(f"{name}.wav" in stderr for name in ("unseen", "damaged", "deleted", "busy"))
    assert "\t30.0000\t" in run_cli(*arguments, "--all-files")[1]


def test_sites_given_as_separate_directories_stay_apart(tmp_path):
    names = {"pond": "20240501_120000.WAV", "ridge": "20240501_120001.WAV"}
    for site, name in names.items():
        write_silence(tmp_path / site / name, 10)
    events = EventTable(Event(1, 2, "owl", 0.9, name) for name in names.values())
    table = keras_sed.summarize(events, [tmp_path / site for site in names], "directory")
    assert table[["directory", "event_count", "recorded_seconds"]].values.tolist() == [
        ["pond", 1, 10],
        ["ridge", 1, 10],
    ]


def test_filters_and_zero_rows(tmp_path):
    write_silence(tmp_path / "a.wav", 10)
    scores = {"Owl": 0.9, "owl ": 0.8, "frog": 0.2, "bat": 0.9}
    events = EventTable(Event(1, 2, label, score, "a.wav") for label, score in scores.items())
    table = keras_sed.summarize(events, tmp_path, classes=["owl", "frog", "fox"], threshold=0.5)
    assert table[["event_label", "event_count", "present"]].values.tolist() == [
        ["Owl", 2, 1],
        ["fox", 0, 0],
        ["frog", 0, 0],
    ]


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        ("baby cry, infant cry,dog", {"Baby cry, infant cry": "1", "Dog": "2"}),
        ("magpie,fox", {"Pica pica_Magpie": "3", "fox": "0"}),
    ],
)
def test_classes_are_named_as_in_detect(tmp_path, run_cli, classes, expected):
    names = ["Baby cry, infant cry", *["Dog"] * 2, *["Pica pica_Magpie"] * 3]
    events = EventTable(Event(i, i + 1, name, 0.5, "a.wav") for i, name in enumerate(names))
    labels.write(events, tmp_path / "events.tsv")
    status, stdout, _ = run_cli("summarize", tmp_path / "events.tsv", "--classes", classes)
    assert status == 0
    assert dict(line.split("\t")[:2] for line in stdout.splitlines()[1:]) == expected


def test_marks_added_in_a_spreadsheet_are_a_review(tmp_path):
    (tmp_path / "marks.csv").write_text(
        "filename,onset,offset,event_label,score,Status\n"
        "a.wav,1,2,owl,0.9,confirmed\na.wav,3,4,owl,0.8,rejected\na.wav,5,6,owl,0.7,\n"
    )
    table = keras_sed.summarize(tmp_path / "marks.csv")
    assert table.event_count.tolist() == [1] and "review" in table.attrs["notes"][0]


def test_tags_reviews_and_listen_logs(tmp_path, write_table):
    write_silence(tmp_path / "a.wav", 10)
    write_table(("a.wav", "owl", 0.9), name="tags.tsv", header=("filename", "event_label", "score"))
    tags = keras_sed.summarize(tmp_path / "tags.tsv", tmp_path)
    assert (tags.present[0], tags.recorded_seconds[0]) == (1, 10) and tags.event_seconds.isna()[0]

    header = "filename", "onset", "offset", "event_label", "status"
    write_table(
        *[("a.wav", 1, 2, "owl", mark) for mark in ("confirmed", "rejected")], header=header
    )
    review = keras_sed.summarize(tmp_path / "labels.tsv", tmp_path)
    assert review.event_count.tolist() == [1] and "review" in review.attrs["notes"][0]

    onset = {"event_label": "owl", "score": 0.9, "onset_utc": "2030-01-01T23:59:59.000Z"}
    messages = [
        {"utc": "2030-01-01T20:30:00.000Z", "input": "ok"},
        onset | {"offset_utc": None},
        onset | {"offset_utc": "2030-01-02T00:00:02.000Z"},
    ]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, messages)) + '\n{"utc')
    log = keras_sed.summarize(tmp_path / "log.jsonl", by="hour", output_zone="+01:00")
    assert log[["hour", "event_count", "event_seconds"]].values.tolist() == [
        [0, 1, 1],
        [1, 0, 2],
        [21, 0, 0],
    ]


def test_undated_recordings_get_empty_hours_and_stay_in_the_totals(tmp_path):
    names = ["20240501_120000.wav", "=notes.wav"]
    for name in names:
        write_silence(tmp_path / name, 5)
    output = io.StringIO()
    events = EventTable(Event(1, 1, "@owl", None, name) for name in names)
    keras_sed.summarize(events, tmp_path, "file day hour", output)
    assert output.getvalue().splitlines()[1:] == [
        "20240501_120000.wav\t2024-05-01\t12\t'@owl\t1\t0.0000\t5.0000\t1",
        "'=notes.wav\t\t\t'@owl\t1\t0.0000\t5.0000\t1",
    ]
    with pytest.raises(InputError, match="no recording has a start time"):
        keras_sed.summarize(events, tmp_path / names[1], "hour")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "site"}, "a site is a directory"),
        ({"output_zone": "../Mars"}, "such as Europe/Berlin"),
        ({"by": "day", "output_zone": "UTC"}, "C_20240331_235959.wav has a time but no zone"),
        ({"out": "events.tsv", "overwrite": True}, "is the table of events"),
        ({"out": "summary.xlsx"}, "must end in"),
        ({"threshold": 50}, "from 0 to 1"),
    ],
)
def test_invalid_arguments_name_the_cause(survey, monkeypatch, options, message):
    monkeypatch.chdir(survey)
    with pytest.raises(InputError, match=message):
        keras_sed.summarize("events.tsv", "cards", **options)


@pytest.mark.slow
def test_report_is_self_contained_and_shows_names_as_text(tmp_path, find_program):
    markup = "<img src=x onerror=alert(1)>"
    names = [f"{markup}/20240501_233000.wav", "b/20240503_050000.wav"]
    for name in (*names, f"{markup}/unseen.wav"):
        write_silence(tmp_path / "cards" / name, 900)
    events = EventTable([Event(1, 2, f"</svg>{markup}", 0.9, names[0])] * 3, names)
    keras_sed.summarize(events, tmp_path / "cards", "directory", tmp_path / "report.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_program("chromium")).new_page()
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert len(urls) == 1 and not page.locator("img, script").count()
        assert page.locator("h2").first.inner_text() == f"</svg>{markup}"
        assert f"{markup}/unseen.wav" in page.locator(".note").first.inner_text()
        assert page.locator("svg").count() == 3
        bars = page.locator("rect title").all_text_contents()
        assert [bar for bar in bars if "not recorded" not in bar] == ["05:00, 0", "23:00, 12"]

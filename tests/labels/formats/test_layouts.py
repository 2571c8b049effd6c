"""Table layouts, encodings and line endings, read through `labels.read`."""

import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_sed import InputError, labels

RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)"
SAMPLES = {
    "audacity": "1.5\t62.25\tbarn owl\n\\\t300.0\t900.0\n70\t71\t007\n",
    "tut": "a.wav\tstreet\t1.5\t62.25\tbarn owl\tmixture\na.wav\tstreet\t70\t71\t007\tmixture\n",
    "tut rare": "a.wav\t1.5\t62.25\tbarn owl\na.wav\t70\t71\t007\n",
    "raven": f"{RAVEN}\tSpecies\n1\tWaveform 1\t1\t1.5\t62.25\tbarn owl\n"
    "1\tSpectrogram 1\t1\t1.5\t62.25\tbarn owl\n2\tSpectrogram 1\t1\t70\t71\t007\n",
    "start": "Start,End,Label\n1.5,62.25,barn owl\n70,71,007\n",
    "clock": "species;begin;stop\nbarn owl;00:01,500;1:02,25\n007;0:01:10;01:11\n",
    "duration": "File,Start time (s),Duration,Class\na.wav,1.5,60.75,barn owl\na.wav,70,1,007\n",
    "milliseconds": "start_ms,end_ms,label\n1500,62250,barn owl\n70000,71000,007\n",
    "jsonl": '{"onset": 1.5, "offset": 62.25, "event_label": "barn owl"}\n'
    '{"onset": 70, "offset": 71, "event_label": "007"}\n',
}


@pytest.fixture
def read_spans(tmp_path):
    def read_text(text, **options):
        (tmp_path / "a.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        events = labels.read(tmp_path / "a.txt", **options)
        return [(event.onset, event.offset, event.label) for event in events]

    return read_text


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize(
    "transform_text",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: text.replace("\n", "\r"),
    ],
)
def test_every_layout_gives_the_same_events(read_spans, name, transform_text):
    assert read_spans(transform_text(SAMPLES[name])) == [(1.5, 62.25, "barn owl"), (70, 71, "007")]


@pytest.mark.parametrize("name", ["audacity", "tut", "raven"])
def test_semicolons_decimal_commas_and_title_rows_give_the_same_events(read_spans, name):
    text = SAMPLES[name].replace("\t", ";").replace(".5", ",5").replace(".25", ",25")
    assert read_spans(f"Night 3;;\n;;\n{text}") == read_spans(SAMPLES[name])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("label", ["Mönchsgrasmücke", "Grünspecht", "12 °C", "é", "½", "€", "œuf"])
def test_short_files_decode_in_each_encoding(read_spans, encoding, label):
    assert read_spans(f"1\t2\t{label}\n".encode(encoding)) == [(1, 2, label)]


@pytest.mark.parametrize(("label", "encoding"), [("Соловей", "cp1251"), ("ウグイス", "cp932")])
def test_other_legacy_encodings_are_rejected(read_spans, label, encoding):
    with pytest.raises(InputError, match=r"a\.txt: is not text in UTF-8, UTF-16 or Windows-1252"):
        read_spans(f"1\t2\t{label}\n".encode(encoding))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1x\t2\towl\n3\t4\tfox\n", "row 1: onset '1x' is not a number"),
        ("\t2\towl\n3\t4\tfox\n", "row 1: onset is empty"),
        ("start,end,species,class\n1,2,owl,bird\n", "species or class. Choose with --label-column"),
        ("start,begin,end,label\n1,1,2,owl\n", "the onset could be start or begin"),
        ("start,end,label\n1,2,owl\n4,3,owl\nx,5,owl\n", r"(?s)row 3: offset.*row 4: start 'x'"),
        ("Start (min),End (min),Species\n0.05,0.1,owl\n", r"no header.*begins 'Start \(min"),
        ("No,Time,Species\n1,12:30,owl\n", "no header"),
        ('start,end,label,notes\n1,2,owl,"far\n3,4,owl,"near"\n', "row 2: .*quote left open"),
        (f"{RAVEN}\tAnnotation\tSite\n1\tS\t1\t1\t2\t\tnorth\n", "row 2: has no label"),
        ("start,end\n1,2\n", "row 2: has no label"),
        (f"{RAVEN}\tBegin File\tCall\n1\t\t1\t1\t2\ta\tx\n2\t\t1\t9\t10\tb\tx\n", "File Offset"),
    ],
)
def test_ambiguous_or_invalid_table_is_rejected_with_the_cause(read_spans, text, message):
    with pytest.raises(InputError, match=message):
        read_spans(text)


def test_literal_quotes_and_multiline_notes_are_accepted(read_spans):
    assert read_spans('1\t2\t"hoo\n3\t4\t"hoo" call\n') == [(1, 2, '"hoo'), (3, 4, '"hoo" call')]
    assert read_spans('start,end,label,notes\n1,2,owl,"far,\nfaint"\n3,4,fox,\n') == [
        (1, 2, "owl"),
        (3, 4, "fox"),
    ]


def test_label_files_of_one_recording_share_its_name(tmp_path, write_audio):
    write_audio("audio/a.wav"), write_audio("audio/b.wav")
    texts = {
        "notes.txt": "",
        "mine/a.txt": "1\t2\towl\n",
        "mine/b.Band.Limited.selections.txt": f"{RAVEN}\n",
    }
    texts["mine/all.txt"] = f"{RAVEN}\tBegin File\tSpecies\n1\tS\t1\t3\t4\ta.wav\tfox\n"
    (tmp_path / "mine").mkdir()
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    assert {name: len(events) for name, events in labels.read(tmp_path).by_file().items()} == {
        "a.wav": 2,
        "b": 0,
    }


def test_recordings_with_equal_basenames_or_no_suffix_stay_distinct(tmp_path):
    rows = [
        f"{number}\tS\t1\t{number}\t9\tD:\\all\\s{number}\\a.wav\t0\towl\n" for number in (1, 2)
    ]
    (tmp_path / "a.txt").write_text(f"{RAVEN}\tBegin Path\tFile Offset (s)\tCall\n{''.join(rows)}")
    assert labels.read(tmp_path / "a.txt").filenames == ("s1/a.wav", "s2/a.wav")
    (tmp_path / "a.csv").write_text("Recording ID,Start,End,Species\nA,1,2,owl\nB,1,2,owl\n")
    assert labels.read(tmp_path / "a.csv").filenames == ("A", "B")


def test_label_column_selects_the_class_and_rename_merges_classes(read_spans):
    text = "start,end,species,class\n1,2,owl,bird\n3,4,Wren,bird\n5,6,fox,mammal\n"
    assert [label for _, _, label in read_spans(text, label_column="Class")] == [
        "bird",
        "bird",
        "mammal",
    ]
    merged_spans = read_spans(text, label_column="species", rename={"owl": "bird", "wren": "bird"})
    assert [label for _, _, label in merged_spans] == ["bird", "bird", "fox"]
    assert read_spans("1\t2\t\n", rename={"": "owl"}) == [(1, 2, "owl")]


def test_multi_file_raven_table_uses_file_offsets(tmp_path):
    (tmp_path / "all.txt").write_text(
        f"{RAVEN}\tBegin Path\tEnd File\tFile Offset (s)\tCall\n"
        "1\tS\t1\t58\t61\tC:\\cards\\a.wav\tb.wav\t58\towl\n"
        "2\tS\t1\t65\t66.5\tC:\\cards\\b.wav\tb.wav\t5\tfox\n"
    )
    spans = [
        (event.filename, event.onset, event.offset) for event in labels.read(tmp_path / "all.txt")
    ]
    assert sorted(spans) == [("a.wav", 58, 60), ("b.wav", 0, 1), ("b.wav", 5, 6.5)]


def test_real_files_match_an_independent_parse(real_data):
    """The expected events come from splitting each file's lines at tabs."""
    column_indices = {
        "audacity": (0, 1, 2),
        "raven": (3, 4, 7),
        "desed": (1, 2, 3),
        "tut": (-3, -2, -1),
    }
    paths = sorted((real_data / "labels").glob("*/*"))
    assert len(paths) == 15
    for path in paths:
        rows = [line.split("\t") for line in path.read_text().splitlines() if line.strip()]
        if path.name == "weak.tsv":
            tags = {name: set(classes) for name, classes in labels.read_weak(path).items()}
            assert tags == {name: set(classes.split(",")) for name, classes in rows[1:]}
        elif path.name == "unlabel_in_domain.tsv":
            with pytest.raises(InputError, match="no header"):
                labels.read(path)
        else:
            onset_index, offset_index, label_index = column_indices[path.parent.name]
            rows = [row for row in rows if row[0] not in ("\\", "Selection", "filename")]
            expected = [
                (float(row[onset_index]), float(row[offset_index]), row[label_index])
                for row in rows
                if row[label_index]
            ]
            assert [
                (event.onset, event.offset, event.label) for event in labels.read(path)
            ] == expected, path


MUTATIONS = [*'\t\n\r,;|"\\ .:-0e{}[\0', "9" * 400, "1e999", "nan", "[" * 5000, "x" * 200_000, "٣"]


@settings(max_examples=400)
@given(
    st.sampled_from(list(SAMPLES.values())),
    st.lists(
        st.tuples(
            st.floats(0, 1),
            st.integers(0, 6),
            st.sampled_from(MUTATIONS).map(str.encode) | st.binary(max_size=2),
        ),
        min_size=1,
        max_size=4,
    ),
)
def test_mutated_file_gives_valid_events_or_an_input_error_in_bounded_memory(
    read_spans, sample, edits
):
    content = sample.encode()
    for relative_position, deleted_count, inserted_bytes in edits:
        index = int(relative_position * len(content))
        content = content[:index] + inserted_bytes + content[index + deleted_count :]
    tracemalloc.start()
    try:
        assert all(0 <= onset <= offset < 10**7 for onset, offset, _ in read_spans(content))
    except InputError as error:
        assert "a.txt" in str(error)
    finally:
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < 3e7

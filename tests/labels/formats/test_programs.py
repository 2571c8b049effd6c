"""Each annotation program's files, constructed from its documented layout."""

import csv
import io
import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_sed import Event, InputError, labels
from keras_sed.audio.formats import encode_wav
from keras_sed.labels.formats import (
    ParseOptions,
    UnknownFormatError,
    read_embedded_labels,
    read_label_file,
)

EXPECTED = [(0.5, 1.25, "barn owl"), (63.0, 64.5, "Mésange")]
RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)"
KALEIDOSCOPE = "INDIR,FOLDER,IN FILE,CHANNEL,OFFSET,DURATION"
REGIONS = [{"start": onset, "end": offset, "labels": [label]} for onset, offset, label in EXPECTED]
UPLOAD = "/data/upload/3/0a1b2c3d-a.wav"


def format_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


def create_task(path=UPLOAD, key="annotations", **fields):
    results = [{"from_name": "label", "type": "labels", "value": region} for region in REGIONS]
    return {"id": 1, "data": {"audio": path}, key: [{"result": results, **fields}]}


def create_bat_recording(time_expansion=1, **fields):
    annotations = [
        {"start_time": onset / time_expansion, "end_time": offset / time_expansion, "class": label}
        | {"low_freq": 100 * time_expansion, "high_freq": 900 * time_expansion, "det_prob": 0.5}
        for onset, offset, label in EXPECTED
    ]
    defaults = {"id": "a.wav", "annotated": True, "issues": False, "time_exp": time_expansion}
    return defaults | {"annotation": annotations} | fields


def create_textgrid(*tiers):
    """Return the short format. A tier is its name and its `(onset, offset, text)` intervals."""
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", "0", "70", "<exists>"]
    lines.append(len(tiers))
    for name, intervals in tiers:
        lines += ['"IntervalTier"', f'"{name}"', 0, 70, len(intervals)]
        for onset, offset, text in intervals:
            lines += [onset, offset, '"{}"'.format(text.replace('"', '""'))]
    return "".join(f"{line}\n" for line in lines)


TABLES = {
    "dcase": "filename\tonset\toffset\tevent_label\n"
    "a.wav\t0.5\t1.25\tbarn owl\na.wav\t63.0\t64.5\tMésange\n",
    "audacity": "0.500000\t1.250000\tbarn owl\n\\\t100.0\t900.0\n63.000000\t64.500000\tMésange\n"
    "\\\t100.0\t900.0\n",
    "tut": "a.wav\tpark\t0.5\t1.25\tbarn owl\na.wav\tpark\t63.0\t64.5\tMésange\n",
    "raven": f"{RAVEN}\tSpecies\tConfidence\n"
    "1\tSpectrogram 1\t1\t0.5\t1.25\t100\t900\tbarn owl\t3\n"
    "2\tSpectrogram 1\t1\t63.0\t64.5\t100\t900\tMésange\t5\n",
    "kaleidoscope": f"{KALEIDOSCOPE}\tAUTO ID*\tMANUAL ID\n".replace(",", "\t")
    + "D:\\bats\t\ta.wav\t0\t0.5\t0.75\tfox\tbarn owl\nD:\\bats\t\ta.wav\t0\t9\t1\tfox\tNoise\n"
    "D:\\bats\t\ta.wav\t0\t63.0\t1.5\tNoID\tMésange\n",
    "praat": "line\ttmin\ttier\ttext\ttmax\n1\t0\tcalls\t?\t0.5\n2\t0.5\tcalls\tbarn owl\t1.25\n"
    "3\t63.0\tcalls\tMésange\t64.5\n",
    "elan": "calls\t\t0.5\t1.25\t0.75\tbarn owl\ncalls\t\t63.0\t64.5\t1.5\tMésange\n",
    "elan_default": "calls\tAna\t00:00:00.500\t0.5\t00:00:01.250\t1.25\t00:00:00.750\t0.75\t"
    "barn owl\ncalls\tAna\t00:01:03.000\t63.0\t00:01:04.500\t64.5\t00:00:01.500\t1.5\tMésange\n",
    "elan_milliseconds": "calls\t500\t1250\tbarn owl\ncalls\t63000\t64500\tMésange\n",
    "elan_header": "Begin Time - msec\tEnd Time - msec\tcalls\tnotes\tFile\n"
    "500\t1250\tbarn owl\tfaint\ta.eaf\n63000\t64500\tMésange\t\ta.eaf\n",
    "regions": "0.500000000\t1\t0.750000000\tbarn owl\n63.000000000\t2\t1.500000000\tMésange\n",
    "regions_header": "TIME\tVALUE\tDURATION\tLABEL\n0.5\t1\t0.75\tbarn owl\n63\t2\t1.5\tMésange\n",
    "boxes": "0.5\t1.25\t100\t900\tbarn owl\n63.0\t64.5\t100\t900\tMésange\n",
    "boxes_header": "START\tEND\tEXTENT START\tEXTENT END\tLABEL\n"
    "0.5\t1.25\t100\t900\tbarn owl\n63.0\t64.5\t100\t900\tMésange\n",
    "das": "name\tstart_seconds\tstop_seconds\tchannel\nbarn owl\t0.5\t1.25\t-1\n"
    "Mésange\t63.0\t64.5\t-1\nfox\t\t0\t-1\n",
    "one_hot": "file\tstart_time\tend_time\tbarn owl\tMésange\na.wav\t0.5\t1.25\t1\t0\n"
    "a.wav\t2\t3\t0\t0\na.wav\t63.0\t64.5\t0\t1\n",
    "presence": "segment_id\tstart_time_seconds\tend_time_seconds\tlabel\tpresent\n"
    "a\t0.5\t1.25\tbarn owl\tPRESENT\na\t2\t3\tfox\tNOT_PRESENT\na\t63\t64.5\tMésange\tPRESENT\n",
}
DOCUMENTS = {
    "textgrid_short": create_textgrid(("calls", [(0, 0.5, ""), *EXPECTED])),
    "textgrid_long": """File type = "ooTextFile"
Object class = "TextGrid"

xmin = 0
xmax = 70
tiers? <exists>
size = 1
item []:
    item [1]:
        class = "IntervalTier"
        name = "calls"
        xmin = 0
        xmax = 70
        intervals: size = 2
        intervals [1]:
            xmin = 0.5
            xmax = 1.25
            text = "barn owl"
        intervals [2]:
            xmin = 63
            xmax = 64.5
            text = "Mésange"
""",
    "eaf": """<?xml version="1.0" encoding="UTF-8"?>
<ANNOTATION_DOCUMENT><HEADER TIME_UNITS="milliseconds">
<MEDIA_DESCRIPTOR MEDIA_URL="file:///D:/x/a.wav" MIME_TYPE="audio/x-wav" TIME_ORIGIN="500"/>
</HEADER><TIME_ORDER>
<TIME_SLOT TIME_SLOT_ID="t1" TIME_VALUE="0"/><TIME_SLOT TIME_SLOT_ID="t2" TIME_VALUE="750"/>
<TIME_SLOT TIME_SLOT_ID="t3" TIME_VALUE="62500"/><TIME_SLOT TIME_SLOT_ID="t4" TIME_VALUE="64000"/>
</TIME_ORDER><TIER TIER_ID="calls">
<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="a1" TIME_SLOT_REF1="t1" TIME_SLOT_REF2="t2">
<ANNOTATION_VALUE>barn owl</ANNOTATION_VALUE></ALIGNABLE_ANNOTATION></ANNOTATION>
<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="a2" TIME_SLOT_REF1="t3" TIME_SLOT_REF2="t4">
<ANNOTATION_VALUE>Mésange</ANNOTATION_VALUE></ALIGNABLE_ANNOTATION></ANNOTATION>
</TIER><TIER TIER_ID="type" PARENT_REF="calls">
<ANNOTATION><REF_ANNOTATION ANNOTATION_ID="a3" ANNOTATION_REF="a2">
<ANNOTATION_VALUE>song</ANNOTATION_VALUE></REF_ANNOTATION></ANNOTATION>
</TIER></ANNOTATION_DOCUMENT>
""",
    "svl": """<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE sonic-visualiser>
<sv><data><model id="1" sampleRate="8000" type="sparse" dataset="0" subtype="box"/>
<dataset id="0" dimensions="2">
<point frame="4000" value="100" duration="6000" extent="800" label="barn owl"/>
<point frame="504000" value="100" duration="12000" extent="800" label="Mésange"/>
</dataset></data></sv>
""",
    "label_studio": json.dumps([create_task(), create_task("b.wav", was_cancelled=True)]),
    "label_studio_minimal": json.dumps([{"id": 1, "audio": UPLOAD, "label": REGIONS}]),
    "label_studio_csv": format_csv(
        [
            ["annotation_id", "annotator", "audio", "id", "label"],
            [1, 1, "/data/local-files/?d=site/a.wav", 1, json.dumps(REGIONS)],
        ]
    ),
    "batdetect2": json.dumps(create_bat_recording(), indent=2),
    "batdetect2_expanded": json.dumps([create_bat_recording(time_expansion=10)]),
    "json_array": json.dumps(
        [dict(zip(("onset", "offset", "event_label"), span, strict=True)) for span in EXPECTED]
    ),
    "json_lines": "".join(
        json.dumps({"onset": onset, "offset": offset, "event_label": label}) + "\n"
        for onset, offset, label in EXPECTED
    ),
}
SAMPLES = TABLES | DOCUMENTS


@pytest.fixture
def parse_text(tmp_path):
    def parse(content, name="a.txt", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        label_file = read_label_file(path, ParseOptions(**options))
        if label_file.errors:
            raise InputError(label_file.errors[0])
        return label_file

    return parse


def list_spans(label_file):
    return [(event.onset, event.offset, event.label) for event in label_file.events]


@pytest.mark.parametrize("name", SAMPLES)
def test_each_format_gives_the_same_events(parse_text, name):
    label_file = parse_text(SAMPLES[name])
    assert list_spans(label_file) == EXPECTED
    assert list(label_file.filenames) in (["a"], ["a.wav"])
    assert not label_file.is_detector_output


@pytest.mark.parametrize(
    "name", ["audacity", "raven", "boxes", "boxes_header", "svl", "batdetect2_expanded"]
)
def test_frequency_bounds_are_kept(parse_text, name):
    events = parse_text(SAMPLES[name]).events
    assert [(event.low_hz, event.high_hz) for event in events] == [(100, 900)] * 2


def test_frequency_bounds_do_not_change_equality_or_repr():
    event = Event(1.0, 2.0, "owl", low_hz=100, high_hz=900)
    assert repr(event) == "Event(onset=1.0, offset=2.0, label='owl', score=None, filename='')"
    assert event == Event(1.0, 2.0, "owl")
    assert event.with_names(label="fox").high_hz == 900


@settings(max_examples=300)
@given(
    name=st.sampled_from(list(TABLES)),
    separator=st.sampled_from("\t,;"),
    has_decimal_comma=st.booleans(),
    drops_zeros=st.booleans(),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title_rows=st.sampled_from([[], [["Night three"], []]]),
    empty_column_count=st.integers(0, 2),
)
def test_a_table_saved_by_a_spreadsheet_gives_the_same_events(
    parse_text,
    name,
    separator,
    has_decimal_comma,
    drops_zeros,
    quoting,
    newline,
    encoding,
    title_rows,
    empty_column_count,
):
    def format_cell(cell):
        if not cell.replace(".", "").replace(":", "").isdecimal():
            return cell
        if drops_zeros and "." in cell:
            cell = cell.rstrip("0").rstrip(".")
        return cell.replace(".", ",") if has_decimal_comma else cell

    rows = [list(map(format_cell, line.split("\t"))) for line in TABLES[name].splitlines()]
    width = len(rows[0]) + empty_column_count
    rows = [row + [""] * (width - len(row)) for row in [*title_rows, *rows, []]]
    text = format_csv(rows, delimiter=separator, quoting=quoting, lineterminator=newline)
    assert list_spans(parse_text(text.encode(encoding))) == EXPECTED


@pytest.mark.parametrize("name", DOCUMENTS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_document_saved_on_windows_gives_the_same_events(parse_text, name, encoding):
    content = DOCUMENTS[name].replace("\n", "\r\n").encode(encoding)
    assert list_spans(parse_text(content)) == EXPECTED


MUTATIONS = [*'\t\n,;"{}[]<>=-0', "null", "[]", "{}", "1e999", "nan", "9" * 5000, "true", ""]


@settings(max_examples=600)
@given(
    st.sampled_from(list(SAMPLES)),
    st.lists(
        st.tuples(st.integers(0, 10**4), st.integers(0, 9), st.sampled_from(MUTATIONS)),
        min_size=1,
        max_size=3,
    ),
)
def test_a_mutated_file_gives_valid_events_or_an_input_error(parse_text, name, edits):
    text = SAMPLES[name]
    for position, deleted_count, inserted_text in edits:
        index = position % len(text)
        text = text[:index] + inserted_text + text[index + deleted_count :]
    try:
        assert all(
            0 <= onset <= offset < 10**7 for onset, offset, _ in list_spans(parse_text(text))
        )
    except InputError as error:
        assert "a.txt" in str(error)


@pytest.mark.parametrize(
    "text",
    [
        f"{RAVEN}\tCommon Name\tSpecies Code\tConfidence\n1\tS\t1\t0\t3\t0\t9\towl\to1\t0.8\n"
        "2\tS\t1\t3\t6\t0\t9\tnocall\tnocall\t1.0\n",
        "Start (s),End (s),Scientific name,Common name,Confidence,File\n0,3,Strix,owl,1,a.wav\n",
        f"{KALEIDOSCOPE},scientific_name,common_name,confidence\nD:,x,a.wav,0,0,3,Strix,owl,0.8\n",
        f"{KALEIDOSCOPE},TOP1MATCH*,TOP1DIST,MANUAL ID\nD:,,a.wav,0,0,3,owl,0.2,\n",
        f"{KALEIDOSCOPE},AUTO ID*,MANUAL ID\nD:,,a.wav,0,0,3,owl,\nD:,,b.wav,0,0,3,Noise,\n",
        "0.0\t3.0\towl\t0.8\n",
        "id,det_prob,start_time,end_time,class,class_prob\n0,0.6,0,3,owl,0.5\n",
        "start,end,label,Probability\n0,3,owl,85%\n",
        "start,end,label,logit\n0,3,owl,-1\n",
        '{"onset": 0, "offset": 3, "event_label": "owl", "confidence": 0.8}\n',
    ],
)
def test_detector_tables_are_identified(parse_text, text):
    label_file = parse_text(text)
    assert label_file.is_detector_output
    assert list_spans(label_file) == [(0, 3, "owl")]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([create_task(key="predictions", score=0.8)]),
        json.dumps(create_bat_recording(annotated=False)),
        "name,start_seconds,stop_seconds\npulse_proposals,1,1\n",
        "filename,label,confidence\na.wav,owl,0.8\n",
        "Start (s),End (s),Scientific name,Common name,Confidence,File\n",
    ],
)
def test_predictions_of_annotation_programs_are_identified(parse_text, text):
    assert parse_text(text).is_detector_output


@pytest.mark.parametrize("confidence", ["high", "3", "3.0", ""])
def test_an_annotators_confidence_is_not_a_score(parse_text, confidence):
    assert not parse_text(f"start,end,label,confidence\n1,2,owl,{confidence}\n").is_detector_output


def test_unannotated_recordings_are_not_negative(parse_text):
    rows = "D:,,a.wav,0,0,1,fox,owl\nD:,,a.wav,0,2,1,fox,\nD:,,b.wav,0,0,1,fox,\n"
    kaleidoscope = parse_text(f"{KALEIDOSCOPE},AUTO ID,MANUAL ID\n{rows}")
    assert [(event.label, event.status) for event in kaleidoscope.events] == [
        ("owl", ""),
        ("", "unknown"),
    ]
    tasks = parse_text(json.dumps([create_task(), create_task("b.wav", key="predictions")]))
    bats = [create_bat_recording(), create_bat_recording(id="b.wav", issues=True)]
    for label_file in (kaleidoscope, tasks, parse_text(json.dumps(bats))):
        assert list(label_file.filenames) == ["a.wav"]
        assert len(label_file.warnings) == 1
        assert not label_file.is_detector_output


def test_kaleidoscope_directories_distinguish_recordings(parse_text):
    rows = "D:\\bats,north\\may,a.wav,0,0,1,owl\nD:\\bats,south,a.wav,0,0,1,\n"
    assert list(parse_text(f"{KALEIDOSCOPE},MANUAL ID\n{rows}").filenames) == ["north/may/a.wav"]


def test_only_positive_cells_are_events_and_unknown_cells_are_masked(parse_text, tmp_path):
    text = "Audiofilename,Starttime,Endtime,owl,fox\na.wav,1,2,POS,UNK\nb.wav,3,4,NEG,NEG\n"
    label_file = parse_text(text)
    assert {(event.label, event.status) for event in label_file.events} == {
        ("owl", ""),
        ("", "unknown"),
    }
    assert (label_file.classes, list(label_file.filenames)) == (["owl", "fox"], ["a.wav", "b.wav"])
    parse_text("Audiofilename,Starttime,Endtime,Q\na.wav,1,2,POS\na.wav,3,4,UNK\na.wav,5,6,NEG\n")
    events = labels.read(tmp_path / "a.txt", rename={"": "call"})
    assert list(events) == [Event(1, 2, "call", filename="a.wav")]


def test_a_class_column_is_not_read_as_labels_named_0_and_1(parse_text):
    text = "file,start,end,clock_tick,train\na.wav,0,2,1,0\na.wav,2,4,0,1\n"
    expected = [(0, 2, "clock_tick"), (2, 4, "train")]
    assert list_spans(parse_text(text)) == expected
    assert list_spans(parse_text(text, label_column="train")) == expected
    syllables = parse_text("start,end,syllable\n0,1,0\n2,4,1\n", label_column="syllable")
    assert list_spans(syllables) == [(0, 1, "0"), (2, 4, "1")]


@pytest.mark.parametrize("name", ["dcase", "raven", "praat", "das", "one_hot", "presence"])
def test_a_header_alone_marks_its_recording_as_negative(parse_text, name):
    label_file = parse_text(TABLES[name].partition("\n")[0])
    assert (label_file.events, list(label_file.filenames)) == ([], ["a"])


def test_tables_without_times_give_tags(parse_text):
    one_hot = parse_text("file,owl,fox\na.wav,1,1\nb.wav,0,0\nc.wav,UNK,0\n")
    assert (one_hot.kind, one_hot.tags) == ("weak", {"a.wav": ["owl", "fox"], "b.wav": []})
    task = {"data": {"audio": UPLOAD}, "annotations": [{"result": [{"value": {"choices": ["x"]}}]}]}
    assert parse_text(json.dumps([task])).tags == {"a.wav": ["x"]}


def test_tiers_are_merged_or_selected(parse_text):
    text = create_textgrid(
        ("owl", [(1, 2, 'a "hoo"')]), ("fox", [(1, 3, "bark")]), ("notes", [(0, 9, "wind")])
    )
    label_file = parse_text(text)
    assert list_spans(label_file) == [(1, 2, 'a "hoo"'), (1, 3, "bark")]
    assert "--label-column" in label_file.warnings[0]
    assert list_spans(parse_text(text, label_column="Fox")) == [(1, 3, "bark")]
    assert list_spans(parse_text(text, label_column="tier")) == [(1, 2, "owl"), (1, 3, "fox")]
    assert list_spans(parse_text(SAMPLES["eaf"], label_column="type")) == [(63, 64.5, "song")]


def test_columns_apply_only_to_tables_without_a_recognized_header(parse_text):
    text, columns = "0.25,1.5,owl\n1,3,fox\n", ("onset", "duration", "label")
    assert "--columns onset,duration,label" in parse_text(text, "a.csv").warnings[0]
    named_file = parse_text(text, "a.csv", columns=columns)
    assert (list_spans(named_file), named_file.warnings) == (
        [(0.25, 1.75, "owl"), (1, 4, "fox")],
        [],
    )
    assert list_spans(parse_text(TABLES["dcase"], columns=columns)) == EXPECTED
    german_text = "Art;Notiz;Anfang;Ende\nowl;leise;500;1250\n"
    label_file = parse_text(german_text, columns=("label", "-", "onset_ms", "offset_ms"))
    assert list_spans(label_file) == [(0.5, 1.25, "owl")]
    assert not parse_text(text.replace(",", "\t")).warnings


def test_a_recording_column_of_any_name_is_found_by_its_audio(parse_text, write_audio):
    write_audio("x1.wav"), write_audio("x2.wav")
    text = "start,end,label,unit\n1,2,owl,x1\n1,2,owl,x2\n"
    assert list(parse_text(text, "labels.csv").filenames) == ["x1", "x2"]
    text = "behaviour,start,end,label\nflying,1,2,owl\nresting,3,4,owl\n"
    assert list(parse_text(text, "x1.csv").filenames) == ["x1"]


def test_audacity_labels_are_literal_text(parse_text):
    names = ['"hoo"', "-x", "+", "=1", "1.5"]
    text = "".join(f"1.000000\t2.000000\t{name}\n" for name in names)
    assert [event.label for event in parse_text(text).events] == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("unit,start,end,label\nx1,1,2,owl\nx2,3,4,owl\n", "column 'unit' may name recordings"),
        ("start,end,label,take_id\n1,2,owl,7\n3,4,owl,7\n1,2,owl,9\n", "column 'take_id'"),
        ("file,start,end,owl\na.wav,0,2,0.9\na.wav,2,4,0.1\n", "column 'owl' holds scores"),
        (
            "file,start,end,owl\na.wav,0,2,1\na.wav,2,4,0\na.wav,4,6,maybe\n",
            "row 4: owl is 'maybe'",
        ),
        ("calls\t\t1000.0\t2000.0\towl\n", "seconds or milliseconds"),
        ("start_ms;end_ms;label\n1,250;2,500;owl\n", "thousands separator"),
        (TABLES["das"] + "Total\t63.5\t65.75\n", "row 5: is a row of totals"),
        ("start,end,label,site\n5,6,owl,north\n1,2,owl,south\n", "column 'site'"),
        ("5\t1.5\towl\n", "If it is a duration, use --columns"),
        ("-1\t2\towl\n", "onset -1.0 is negative"),
        ("0.5\t1.25\t0.9\towl\n3\t4.5\t0.8\tfox\n", "column 2 may be an offset"),
        ("x1\t1\t2.5\towl\nx2\t3\t4\tfox\n", "may be an ELAN tier or a recording"),
        ("calls\t\t1\t2\towl\n", "seconds or milliseconds"),
        (DOCUMENTS["textgrid_long"][:-30], "invalid TextGrid: expected a quoted string"),
        (DOCUMENTS["label_studio"][:-9], "is not valid JSON"),
        (DOCUMENTS["svl"].replace("box", "note"), "not a region, box or instant layer"),
    ],
)
def test_ambiguous_or_damaged_files_are_rejected_with_the_cause(parse_text, text, message):
    with pytest.raises(InputError, match=message) as error_info:
        parse_text(text)
    assert not isinstance(error_info.value, UnknownFormatError)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("~$a.xlsx", b"\x05Ana  ", "lock file"),
        ("settings.json", '{"gain": 3}', "not JSON or XML of a known label format"),
        ("a.TextGrid", b"ooBinaryFile\x08TextGrid\0\0\0\0", "is binary"),
        ("CONFIG.TXT", "Device ID : 24\nSample rate (Hz) : 48000\n", "found no header"),
    ],
)
def test_other_files_are_not_label_files(parse_text, name, content, message):
    with pytest.raises(UnknownFormatError, match=message):
        parse_text(content, name)


def write_cue_wav(path, cues):
    """Each cue is a start sample, a length in samples and an encoded name."""

    def pack_chunk(chunk_id, payload):
        return chunk_id + struct.pack("<I", len(payload)) + payload + b"\0" * (len(payload) % 2)

    points, entries = struct.pack("<I", len(cues)), b"adtl"
    for cue_id, (start, length, name) in enumerate(cues, 1):
        points += struct.pack("<II4sIII", cue_id, 0, b"data", 0, 0, start)
        entries += pack_chunk(b"labl", struct.pack("<I", cue_id) + name + b"\0")
        entries += pack_chunk(b"ltxt", struct.pack("<II4s8x", cue_id, length, b"rgn "))
    body = encode_wav(np.zeros(800, np.float32), 100)[8:]
    body += pack_chunk(b"cue ", points) + pack_chunk(b"LIST", entries)
    path.write_bytes(pack_chunk(b"RIFF", body))
    return path


def test_wav_cue_regions_are_events(tmp_path, write_audio):
    cues = [(50, 75, b"barn owl"), (10, 0, b""), (6300, 150, "Mésange".encode("cp1252"))]
    label_file = read_embedded_labels(write_cue_wav(tmp_path / "a.wav", cues))
    assert (list_spans(label_file), list(label_file.filenames)) == (EXPECTED, ["a.wav"])
    assert read_embedded_labels(write_audio("b.wav")) is None
    assert read_embedded_labels(write_cue_wav(tmp_path / "c.wav", cues[1:2])) is None
    label_file = read_embedded_labels(write_cue_wav(tmp_path / "d.wav", [(10, 0, b"click")]))
    assert list_spans(label_file) == [(0.1, 0.1, "click")]


CASE_OPTIONS = {
    "dcase-fewshot-pos-unk": {"rename": {"": "call"}},
    "nips4bplus-start-duration": {"columns": ("onset", "duration", "label")},
    "opensoundscape-one-hot": {"rename": {"": "dog"}},
}
CASE_PREFIXES = "absolute audioset birdnet dcase elan excel kaleidoscope label nips opensoundscape "
CASE_PREFIXES += "praat raven sonic textgrid wav"


@pytest.mark.parametrize("prefix", CASE_PREFIXES.split())
def test_shared_cases_give_their_expected_rows(real_data, prefix):
    cases = sorted((real_data / "cases").glob(f"{prefix}*"))
    assert cases
    for case in cases:
        expected = {}
        for line in (case / "expected.tsv").read_text(encoding="utf-8").splitlines()[1:]:
            filename, onset, offset, label = line.split("\t")
            spans = expected.setdefault(filename.removesuffix(".wav"), [])
            spans += [(float(onset), float(offset), label)] if label else []
        table = labels.read(case / "input", **CASE_OPTIONS.get(case.name, {}))
        actual = {
            name.rpartition("/")[2].removesuffix(".wav"): [
                (event.onset, event.offset, event.label) for event in events
            ]
            for name, events in table.by_file().items()
        }
        assert actual == expected, case.name

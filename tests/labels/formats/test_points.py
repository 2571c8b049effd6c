import pytest

from keras_sed import Event, EventTable, InputError, labels
from keras_sed.labels.writers import FORMATS

EXPECTED = [(0.5, 0.5, "S1"), (1.25, 1.25, "S2")]
TEXTGRID = """File type = "ooTextFile"
Object class = "TextGrid"
0 2 <exists> 1
"TextTier" "beats" 0 2 2
0.5 "S1"
1.25 "S2"
"""
SVL = """<?xml version="1.0" encoding="UTF-8"?>
<sv><data>
<model id="1" sampleRate="8000" type="sparse" dimensions="1" resolution="1" dataset="0"/>
<dataset id="0" dimensions="1"><point frame="4000" label="S1"/><point frame="10000" label="S2"/>
</dataset></data></sv>
"""
SAMPLES = {
    "audacity": "0.500000\t0.500000\tS1\n1.250000\t1.250000\tS2\n",
    "time_and_class": "time,class\n0.5,S1\n1.25,S2\n",
    "onset_with_filename": "filename\tonset\tevent_label\na.wav\t0.5\tS1\na.wav\t1.25\tS2\n",
    "spreadsheet": "No;Species;Time (s);Notes\r\n1;S1;0,5;faint\r\n2;S2;1,25;\r\n",
    "milliseconds": "time_ms,label\n500,S1\n1250,S2\n",
    "clock": "Time,Label\n0:00.500,S1\n0:01.250,S2\n",
    "das": "name,start_seconds,stop_seconds\nS1,0.5,0.5\nS2,1.25,1.25\n",
    "audition": "Name\tStart\tDuration\tTime Format\tType\n"
    "S1\t0:00.500\t0:00.000\tdecimal\tCue\nS2\t0:01.250\t0:00.000\tdecimal\tCue\n",
    "raven": "Selection\tBegin Time (s)\tEnd Time (s)\tAnnotation\n"
    "1\t0.5\t0.5\tS1\n2\t1.25\t1.25\tS2\n",
    "praat": TEXTGRID,
    "sonic_visualiser": SVL,
    "sonic_visualiser_text": "0.500000000,S1\n1.250000000,S2\n",
}


def read_spans(tmp_path, text, **options):
    path = tmp_path / "a.txt"
    path.write_bytes(text.encode())
    return [(event.onset, event.offset, event.label) for event in labels.read(path, **options)]


@pytest.mark.parametrize("name", SAMPLES)
def test_point_labels_have_offset_equal_to_onset(tmp_path, name):
    assert read_spans(tmp_path, SAMPLES[name]) == EXPECTED


def test_columns_option_reads_points(tmp_path):
    assert read_spans(tmp_path, "S1 0.5\nS2 1.25\n", columns=("label", "time")) == EXPECTED
    spans = read_spans(tmp_path, "seconds\n0.5\n2\n", columns=("onset",), rename={"": "beat"})
    assert spans == [(0.5, 0.5, "beat"), (2, 2, "beat")]
    with pytest.raises(InputError, match="columns must include onset"):
        read_spans(tmp_path, "S1 0.5\n", columns=("label", "offset"))


@pytest.mark.parametrize(
    "text",
    [
        "start,until,label\n0.5,0.9,owl\n",
        "start,end_frame,label\n0.5,90,owl\n",
        "time,species\n05:30:00,owl\n",
        "date,time,species\n2024-05-01,530,owl\n",
        "1,owl\n2,fox\n",
    ],
)
def test_table_that_may_have_intervals_or_times_of_day_is_not_read_as_points(tmp_path, text):
    with pytest.raises(InputError, match="no header"):
        read_spans(tmp_path, text)


@pytest.mark.parametrize("format_name", FORMATS)
def test_points_survive_every_output_format(tmp_path, format_name):
    events = [Event(0.0, 0.0, "S1", 0.5, "a.wav"), Event(1.234567, 1.234567, "S2", 0.75, "a.wav")]
    text = labels.to_text(EventTable(events), format_name)
    assert read_spans(tmp_path, text) == [(0, 0, "S1"), (1.234567, 1.234567, "S2")]

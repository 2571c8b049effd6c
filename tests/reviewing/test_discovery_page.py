"""`discover` on synthetic sweeps, and its page in Chromium."""

import numpy as np
import pytest
from playwright.sync_api import expect

import keras_sed
from keras_sed.data.discovery import load_corpus
from keras_sed.labels.partial import compute_annotation_mask

ONSETS = {"up": [0.5, 2.5, 4.5], "down": [1.5, 3.5, 5.5]}


@pytest.fixture
def discovery(tmp_path, write_audio, create_sweeps):
    for seed, name in enumerate(["a", "b", "=c", "<b>d"]):
        write_audio(f"archive/{name}.wav", create_sweeps(7, ONSETS, seed=seed))
    page, index = tmp_path / "page.html", tmp_path / "index"
    return keras_sed.discover(tmp_path / "archive", page, clusters=2, index=index)


def download_corpus(page, directory):
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(directory / "labels.tsv")
    return load_corpus([directory])


def test_each_kind_of_sweep_is_one_cluster(discovery):
    onsets_by_cluster = {}
    for event in discovery.events:
        onsets_by_cluster.setdefault(event.label, []).append(event.onset)
    actual = sorted(map(sorted, onsets_by_cluster.values()))
    np.testing.assert_allclose(actual, [sorted(4 * times) for times in ONSETS.values()], atol=0.03)


def test_silence_is_an_error(tmp_path, write_audio, run_cli):
    path, page = write_audio("silent.wav", np.zeros(16_000)), tmp_path / "page.html"
    status, _, error = run_cli("discover", path, "--out", page, "--index", tmp_path / "index")
    assert status == 1 and "found no sound" in error and not page.exists()


@pytest.mark.slow
def test_download_labels_named_sounds_and_rejects_only_shown_audio(
    discovery, tmp_path, open_page, device, read_page_data
):
    page = open_page(tmp_path / "page.html")
    page.click("#download")
    expect(page.locator("#notice")).to_contain_text("Name at least one")
    first, second = page.locator("article").nth(0), page.locator("article").nth(1)
    first.locator(".play").click()
    expect(first.locator(".playhead:visible")).to_have_count(1)
    first.locator(".name").fill('=<i>"call"')
    first.locator("figure input").first.uncheck()
    second.locator(".dismiss").click()
    page.reload()
    expect(page.locator("#progress")).to_have_text("1 named, 1 dismissed, 1 left")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    corpus = download_corpus(page, tmp_path / "archive")
    assert corpus.classes == ('=<i>"call"',)
    assert sum(len(recording.events) for recording in corpus.recordings) == 11
    recordings = {recording.path.name: recording for recording in corpus.recordings}

    def is_background(sound):
        regions = recordings[sound["file"]].checked
        mask = compute_annotation_mask(regions, corpus.classes, frame_count=700, hop_seconds=0.01)
        return mask[round(50 * (sound["onset"] + sound["offset"])), 0] == 1

    named, dismissed, quiet = read_page_data(tmp_path / "page.html")["cards"]
    assert all(map(is_background, dismissed["shown"]))
    assert len(dismissed["others"]) == 4
    assert not any(map(is_background, [named["shown"][0], *dismissed["others"], *quiet["shown"]]))

    page.uncheck("#label-all")
    corpus = download_corpus(page, tmp_path / "archive")
    assert sum(len(recording.events) for recording in corpus.recordings) == 7


@pytest.mark.slow
def test_download_trains_a_model_even_if_storage_is_blocked(
    discovery, tmp_path, open_page, small_recipe
):
    block_storage = "Object.defineProperty(window, 'localStorage', {get() { throw Error() }})"
    page = open_page(tmp_path / "page.html", block_storage)
    expect(page.locator("#notice")).to_contain_text("blocks storage")
    page.locator(".name").nth(0).fill("first")
    page.locator(".name").nth(1).fill("second")
    page.locator(".dismiss").nth(2).click()
    download_corpus(page, tmp_path / "archive")
    detector = keras_sed.train(tmp_path / "archive", recipe=small_recipe, epochs=1)
    assert tuple(detector.classes) == ("first", "second")

// Decoding, drawing and playing what snippets.py encodes. Times are seconds of the recording, and a range is { start, end }.

const NOISE_FLOOR_QUANTILE = 0.25;
const NOISE_FLOOR_OFFSET_DB = 5; // The mean power of noise is this far above that quantile.
const MIN_RANGE_DB = 25, MAX_RANGE_DB = 60, MAX_FLOOR_DEPTH_DB = 80;
const GAMMA = 0.75; // Brightens faint sounds.
const MIN_FFT_SIZE = 128, MAX_FFT_SIZE = 512;
const MAX_PLAYBACK_GAIN = 30;

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
const computeQuantile = (values, share) => Float32Array.from(values).sort()[Math.floor(share * values.length)];
const computeMax = (values) => values.reduce((max, value) => Math.max(max, value), -Infinity);

// Returns a function from (samples, centre index) to the power density of that frame, by a radix-2 FFT with a Hann window.
function createPowerSpectrum(size) {
  const hann = Float32Array.from({ length: size }, (_, index) => Math.sin((Math.PI * index) / size) ** 2);
  const cosines = hann.map((_, index) => Math.cos((2 * Math.PI * index) / size));
  const sines = hann.map((_, index) => -Math.sin((2 * Math.PI * index) / size));
  const reversedIndices = new Uint16Array(size);
  for (let index = 1; index < size; index++) reversedIndices[index] = (reversedIndices[index >> 1] >> 1) | ((index & 1) * (size >> 1));
  const real = new Float32Array(size), imaginary = new Float32Array(size);

  return (samples, centre) => {
    // A frame that overhangs either end would show the cut as a broadband click.
    const start = Math.max(Math.min(Math.round(centre) - size / 2, samples.length - size), 0);
    for (let index = 0; index < size; index++) real[reversedIndices[index]] = (samples[start + index] ?? 0) * hann[index];
    imaginary.fill(0);
    for (let half = 1; half < size; half *= 2) {
      for (let offset = 0; offset < half; offset++) {
        const cosine = cosines[(offset * size) / (2 * half)], sine = sines[(offset * size) / (2 * half)];
        for (let even = offset, odd = offset + half; odd < size; even += 2 * half, odd += 2 * half) {
          const productReal = cosine * real[odd] - sine * imaginary[odd];
          const productImaginary = cosine * imaginary[odd] + sine * real[odd];
          real[odd] = real[even] - productReal;
          imaginary[odd] = imaginary[even] - productImaginary;
          real[even] += productReal;
          imaginary[even] += productImaginary;
        }
      }
    }
    return real.slice(0, size / 2).map((value, bin) => (value ** 2 + imaginary[bin] ** 2) / size);
  };
}

// Returns levels in dB as [column][bin]. A column is the maximum of its frames, so that no short sound is skipped.
function computeSpectrogram(samples, startIndex, endIndex, columnCount, fftSize) {
  const computePower = createPowerSpectrum(fftSize), columnSamples = (endIndex - startIndex) / columnCount;
  const frameCount = Math.ceil((1.5 * columnSamples) / fftSize);
  return Array.from({ length: columnCount }, (_, column) => {
    const peaks = new Float32Array(fftSize / 2).fill(1e-14);
    for (let frame = 0; frame < frameCount; frame++) {
      const power = computePower(samples, startIndex + (column + (frame + 0.5) / frameCount) * columnSamples);
      for (let bin = 0; bin < peaks.length; bin++) peaks[bin] = Math.max(peaks[bin], power[bin]);
    }
    return peaks.map((peak) => 10 * Math.log10(peak));
  });
}

// Returns each bin's noise floor, and the range above it, in dB. A median over frequency keeps steady tones visible.
function estimateLevels(samples) {
  const columns = computeSpectrogram(samples, 0, samples.length, 400, MAX_FFT_SIZE);
  const minFloor = computeMax(columns.map(computeMax)) - MAX_FLOOR_DEPTH_DB;
  const quantiles = columns[0].map((_, bin) => computeQuantile(columns.map((column) => column[bin]), NOISE_FLOOR_QUANTILE));
  const floors = quantiles.map((_, bin) => {
    const radius = clamp(bin, 2, 16), neighbours = quantiles.subarray(Math.max(bin - radius, 0), bin + radius + 1);
    return Math.max(computeQuantile(neighbours, 0.5), minFloor) + NOISE_FLOOR_OFFSET_DB;
  });
  const maxExcess = computeMax(columns.map((column) => computeMax(column.map((level, bin) => level - floors[bin]))));
  return { floors, rangeDb: clamp(maxExcess, MIN_RANGE_DB, MAX_RANGE_DB) };
}

class Snippet {
  #buffer = null;
  #levels = null;

  constructor(fields) {
    Object.assign(this, fields);
  }

  // Resolves to an AudioBuffer, which is cached until release().
  decode() {
    this.#buffer ??= new OfflineAudioContext(1, 1, this.playbackRate).decodeAudioData(
      Uint8Array.from(atob(this.audio), (character) => character.charCodeAt(0)).buffer,
    );
    return this.#buffer;
  }

  release() {
    this.#buffer = null;
  }

  toPlaybackSeconds(seconds) {
    return (seconds - this.start) * this.slowdownFactor;
  }

  // Draws the spectrogram of `range`, from 0 Hz to maxFrequencyHz. The window shortens as the range does.
  async draw(canvas, range, columnCount = 560) {
    const samples = (await this.decode()).getChannelData(0);
    const { floors, rangeDb } = (this.#levels ??= estimateLevels(samples));
    const [startIndex, endIndex] = [range.start, range.end].map((seconds) => this.toPlaybackSeconds(seconds) * this.playbackRate);
    const fftSize = clamp(2 ** Math.round(Math.log2((endIndex - startIndex) / 64)), MIN_FFT_SIZE, MAX_FFT_SIZE);
    const rowCount = Math.round((fftSize * this.maxFrequencyHz) / (this.playbackRate * this.slowdownFactor));
    const image = new ImageData(columnCount, rowCount), pixels = new Uint32Array(image.data.buffer);
    const colours = new Uint32Array(Uint8Array.from(pageData.colourMap).buffer);
    computeSpectrogram(samples, startIndex, endIndex, columnCount, fftSize).forEach((levels, column) => {
      for (let bin = 0; bin < rowCount; bin++) {
        const brightness = clamp((levels[bin] - floors[(bin * MAX_FFT_SIZE) / fftSize]) / rangeDb, 0, 1) ** GAMMA;
        pixels[(rowCount - 1 - bin) * columnCount + column] = colours[Math.round(255 * brightness)];
      }
    });
    Object.assign(canvas, { width: columnCount, height: rowCount }).getContext("2d").putImageData(image, 0, 0);
  }

  // Fills `axis` with labels at round frequencies.
  renderFrequencyTicks(axis) {
    const maxKhz = this.maxFrequencyHz / 1000, magnitude = 10 ** Math.floor(Math.log10(maxKhz / 5));
    const stepKhz = magnitude * [1, 2, 5, 10].find((factor) => 5 * factor * magnitude >= maxKhz);
    for (let index = 0; index * stepKhz < 0.95 * maxKhz; index++) {
      const tick = axis.appendChild(document.createElement("span"));
      tick.textContent = index ? Number((index * stepKhz).toFixed(3)) : "kHz";
      tick.style.bottom = `${(100 * index * stepKhz) / maxKhz}%`;
    }
  }
}

// Plays one snippet at a time. `speed` and `isLooping` apply from the next call of play().
class Player {
  speed = 1;
  isLooping = false;
  #context = null;
  #playback = null;

  get snippet() {
    return this.#playback?.snippet;
  }

  // `reportPosition` receives the time on each animation frame, and null when playback ends.
  async play(snippet, range, reportPosition) {
    this.stop();
    const playback = (this.#playback = { snippet, range, reportPosition });
    if (navigator.audioSession) navigator.audioSession.type = "playback"; // Otherwise an iPhone's silent mode mutes it.
    const context = (this.#context ??= new AudioContext());
    context.resume();
    const buffer = await snippet.decode();
    if (playback !== this.#playback) return;

    const loopStart = snippet.toPlaybackSeconds(range.start), loopEnd = snippet.toPlaybackSeconds(range.end);
    const samples = buffer.getChannelData(0).subarray(loopStart * buffer.sampleRate, loopEnd * buffer.sampleRate);
    const gain = Math.min(0.7 / Math.max(computeMax(samples.map(Math.abs)), 0), MAX_PLAYBACK_GAIN);
    const { speed, isLooping } = this, startTime = context.currentTime;
    const source = new AudioBufferSourceNode(context, { buffer, loopStart, loopEnd, loop: isLooping, playbackRate: speed });
    source.connect(new GainNode(context, { gain })).connect(context.destination);
    source.onended = () => playback === this.#playback && this.stop();
    source.start(0, loopStart, isLooping ? undefined : loopEnd - loopStart);
    playback.source = source;

    const updatePosition = () => {
      if (playback !== this.#playback) return;
      const elapsedSeconds = ((context.currentTime - startTime) * speed) / snippet.slowdownFactor, seconds = range.end - range.start;
      reportPosition(range.start + (isLooping ? elapsedSeconds % seconds : Math.min(elapsedSeconds, seconds)));
      requestAnimationFrame(updatePosition);
    };
    updatePosition();
  }

  restart() {
    if (this.#playback) this.play(this.#playback.snippet, this.#playback.range, this.#playback.reportPosition);
  }

  stop() {
    const playback = this.#playback;
    this.#playback = null;
    playback?.source?.stop();
    playback?.reportPosition(null);
  }
}

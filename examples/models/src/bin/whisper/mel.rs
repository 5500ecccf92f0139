//! The log-mel spectrogram that Whisper was trained on.

use crate::audio::RATE;
use anyhow::Result;
use realfft::RealFftPlanner;
use std::f32::consts::TAU;

/// The samples in a frame, and from one frame to the next.
const FRAME: usize = 400;
pub(crate) const HOP: usize = 160;
/// The powers of ten that are kept below the loudest value.
const RANGE: f32 = 8.0;

/// `[frames, bands]`, with a frame centred on every [`HOP`]th sample.
pub(crate) fn spectrogram(samples: &[f32], bands: usize) -> Result<Vec<f32>> {
    let fft = RealFftPlanner::<f32>::new().plan_fft_forward(FRAME);
    let (mut frame, mut spectrum) = (fft.make_input_vec(), fft.make_output_vec());
    let hann: Vec<_> = (0..FRAME).map(|index| 0.5 - 0.5 * (TAU * index as f32 / FRAME as f32).cos()).collect();
    let filters = filters(bands);
    let mut levels = Vec::new();
    for centre in (0..samples.len() / HOP).map(|frame| frame * HOP) {
        let last = samples.len() - 1;
        for (index, (value, weight)) in frame.iter_mut().zip(&hann).enumerate() {
            // The recording is mirrored at both ends.
            *value = weight * samples[last.abs_diff(last.abs_diff((centre + index).abs_diff(FRAME / 2)))];
        }
        fft.process(&mut frame, &mut spectrum)?;
        levels.extend(filters.iter().map(|filter| {
            filter.iter().map(|&(bin, weight)| weight * spectrum[bin].norm_sqr()).sum::<f32>().max(1e-10).log10()
        }));
    }
    let floor = levels.iter().copied().fold(f32::MIN, f32::max) - RANGE;
    Ok(levels.into_iter().map(|level| (level.max(floor) + 4.0) / 4.0).collect())
}

/// Each band's bins with their weights: triangles of equal area, evenly spaced on Slaney's mel scale. That scale is
/// linear up to 1 kHz, which is 15 mels, and then rises by a factor of 6.4 every 27 mels.
fn filters(bands: usize) -> Vec<Vec<(usize, f32)>> {
    let hertz = |mels: f64| if mels < 15.0 { mels * 1000.0 / 15.0 } else { 1000.0 * 6.4f64.powf((mels - 15.0) / 27.0) };
    let top = 15.0 + 27.0 * (RATE as f64 / 2000.0).log(6.4);
    let filter = |band: usize| {
        let [low, peak, high] = [0, 1, 2].map(|corner| hertz(top * (band + corner) as f64 / (bands + 1) as f64));
        let weight = |at: f64| ((at - low) / (peak - low)).min((high - at) / (high - peak)) * 2.0 / (high - low);
        let weights = (0..=FRAME / 2).map(|bin| (bin, weight((bin * RATE) as f64 / FRAME as f64) as f32));
        weights.filter(|&(_, weight)| weight > 0.0).collect()
    };
    (0..bands).map(filter).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tone_lies_in_its_band_and_the_rest_is_floored() -> Result<()> {
        let tone: Vec<_> = (0..1600).map(|index| (TAU * (index % 16) as f32 / 16.0).sin()).collect();
        let levels = spectrogram(&tone, 80)?;
        assert_eq!(levels.len(), 10 * 80);
        let frame = &levels[5 * 80..][..80];
        // 1 kHz is 15 of 45.2 mels, nearest to the peak of the 27th band.
        assert_eq!((0..80).max_by(|&a, &b| frame[a].total_cmp(&frame[b])), Some(26));
        assert!((frame[26] - frame[79] - RANGE / 4.0).abs() < 0.01);
        Ok(())
    }
}

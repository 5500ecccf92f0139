//! From a WAV file to the one channel at 16 kHz that Whisper hears.

use anyhow::{Context, Result, ensure};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Async, FixedAsync, Resampler, SincInterpolationParameters, SincInterpolationType};
use std::{fs::File, io::ErrorKind, path::Path};
use symphonia::core::{errors::Error, formats::FormatReader, formats::TrackType, io::MediaSourceStream};
use symphonia::default::{formats::WavReader, get_codecs};

/// Samples a second.
pub(crate) const RATE: usize = 16_000;

pub(crate) fn read(path: &Path) -> Result<Vec<f32>> {
    ensure!(!path.is_dir(), "this is a folder");
    let stream = MediaSourceStream::new(Box::new(File::open(path)?), Default::default());
    let mut reader = WavReader::try_new(stream, Default::default()).context("this is not a usable WAV file")?;
    let parameters = reader.default_track(TrackType::Audio).and_then(|track| track.codec_params.as_ref()?.audio());
    let parameters = parameters.context("it holds no sound")?;
    let rate = parameters.sample_rate.unwrap_or(0) as usize;
    ensure!((1_000..=768_000).contains(&rate), "its rate is {rate} Hz, not from 1,000 to 768,000");
    let mut decoder = get_codecs().make_audio_decoder(parameters, &Default::default())?;

    let (mut samples, mut frames) = (Vec::new(), Vec::<f32>::new());
    loop {
        let packet = match reader.next_packet() {
            Ok(Some(packet)) => packet,
            Ok(None) => break,
            // A program that records into a pipe cannot know the length, and claims too much.
            Err(Error::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => break,
            Err(error) => return Err(error.into()),
        };
        let decoded = decoder.decode(&packet)?;
        let channels = decoded.spec().channels().count();
        decoded.copy_to_vec_interleaved(&mut frames);
        samples.extend(frames.chunks_exact(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32));
    }
    ensure!(samples.iter().all(|sample| sample.is_finite()), "some of its samples are not finite numbers");
    if rate == RATE || samples.is_empty() { Ok(samples) } else { resample(&samples, rate) }
}

fn resample(samples: &[f32], rate: usize) -> Result<Vec<f32>> {
    let ratio = RATE as f64 / rate as f64;
    let filter = SincInterpolationParameters { interpolation: SincInterpolationType::Linear, ..Default::default() };
    let mut resampler = Async::<f32>::new_sinc(ratio, 1.0, &filter, 4096, 1, FixedAsync::Input)?;
    Ok(resampler.process_all(&InterleavedSlice::new(samples, 1, samples.len())?, samples.len(), None)?.take_data())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::f32::consts::TAU;

    /// Reads a file of 16-bit samples whose header claims this many bytes of them.
    fn read_wav(rate: u32, channels: u16, samples: &[i16], claimed: u32) -> Result<Vec<f32>> {
        let mut bytes = [&b"RIFF"[..], &claimed.saturating_add(36).to_le_bytes(), b"WAVEfmt \x10\0\0\0\x01\0"].concat();
        bytes.extend(channels.to_le_bytes());
        bytes.extend([rate, rate * u32::from(channels) * 2].map(u32::to_le_bytes).as_flattened());
        bytes.extend([channels * 2, 16].map(u16::to_le_bytes).as_flattened());
        bytes.extend([*b"data", claimed.to_le_bytes()].as_flattened());
        bytes.extend(samples.iter().flat_map(|sample| sample.to_le_bytes()));
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        read(file.path())
    }

    #[test]
    fn channels_are_averaged_whatever_length_the_header_claims() -> Result<()> {
        for claimed in [8, 0x7fff_f000, u32::MAX] {
            assert_eq!(read_wav(16_000, 2, &[16_384, 0, -8192, -8192], claimed)?, [0.25, -0.25], "{claimed}");
        }
        assert!(read_wav(0, 1, &[0], 2).is_err());
        Ok(())
    }

    #[test]
    fn resampling_keeps_speech_and_drops_what_would_alias() -> Result<()> {
        let tone = |hertz: f32, index: usize, rate: f32| 0.25 * (TAU * hertz * index as f32 / rate).sin();
        let both = |index| ((tone(100.0, index, 44_100.0) + tone(12_000.0, index, 44_100.0)) * 32_768.0) as i16;
        let samples = read_wav(44_100, 1, &Vec::from_iter((0..4410).map(both)), 8820)?;
        assert_eq!(samples.len(), 1600);
        // A shift of one sample would give 0.01.
        assert!((200..1400).all(|index| (samples[index] - tone(100.0, index, 16_000.0)).abs() < 0.01));
        Ok(())
    }
}

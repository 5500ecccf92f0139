//! From a picture's file to the network's input.

use anyhow::{Result, ensure};
use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};
use serde::Deserialize;
use std::{io::Cursor, path::Path};
use tensorite::Array;

/// From this size on, `transformers` squeezes the whole picture into the square and crops nothing.
const SQUEEZED_FROM: u32 = 384;
const MAX_SIZE: u32 = 4096;
/// A longer strip is cut before it is resized, or a line of pixels would grow to gigabytes. Only its middle is used.
const MAX_ASPECT: u32 = 8;
const MAX_PIXELS: u64 = 1 << 28;

/// Decodes a picture, whatever its file is named, and turns it upright.
pub(crate) fn read(path: &Path) -> Result<RgbImage> {
    let bytes = std::fs::read(path)?;
    let reader = ImageReader::new(Cursor::new(&bytes)).with_guessed_format()?;
    ensure!(reader.format().is_some_and(|format| format.reading_enabled()), "this is not a PNG or JPEG file");
    ensure!(reader.format() != Some(ImageFormat::Jpeg) || jpeg_ends(&bytes), "the file is cut short");
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    let pixels = u64::from(width) * u64::from(height);
    ensure!((1..=MAX_PIXELS).contains(&pixels), "it has {width} × {height} pixels; the limit is {MAX_PIXELS} in all");
    let orientation = decoder.orientation()?;
    let mut picture = DynamicImage::from_decoder(decoder)?;
    picture.apply_orientation(orientation);
    Ok(picture.into_rgb8())
}

/// Whether a JPEG file has its end marker. The decoder would paint what is missing grey, and say nothing.
fn jpeg_ends(bytes: &[u8]) -> bool {
    const SCAN: u8 = 0xDA;
    const END: [u8; 2] = [0xFF, 0xD9];
    // The segments before the first scan may hold a thumbnail, with an end of its own.
    let mut rest = bytes.get(2..).unwrap_or_default();
    while let [0xFF, marker @ 0xC0..=0xFE, high, low, ..] = *rest
        && marker != SCAN
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    rest.windows(2).any(|pair| pair == END)
}

/// `preprocessor_config.json`
#[derive(Deserialize)]
pub(crate) struct Preprocessor {
    size: Size,
    /// The share of the shorter side that is kept.
    crop_pct: f64,
    image_mean: [f32; 3],
    image_std: [f32; 3],
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Size {
    Plain(u32),
    Named { shortest_edge: u32 },
}

impl Preprocessor {
    /// The middle of the picture, resized and normalized, as `[1, size, size, 3]`.
    pub(crate) fn apply(&self, picture: &RgbImage) -> Result<Array> {
        let (Size::Plain(size) | Size::Named { shortest_edge: size }) = self.size;
        ensure!((1..=MAX_SIZE).contains(&size), "the preprocessor's size is {size}, not from 1 to {MAX_SIZE}");
        ensure!((0.25..=1.0).contains(&self.crop_pct), "crop_pct is {}, not from 0.25 to 1", self.crop_pct);
        let square = if size >= SQUEEZED_FROM {
            resize(picture, size, size)
        } else {
            let short = picture.width().min(picture.height());
            let picture = middle(picture, short.saturating_mul(MAX_ASPECT));
            let scaled = |len| ((f64::from(size) / self.crop_pct) as u64 * u64::from(len) / u64::from(short)) as u32;
            middle(&resize(&picture, scaled(picture.width()), scaled(picture.height())), size)
        };
        let normalized =
            |(index, &value)| (f32::from(value) / 255.0 - self.image_mean[index % 3]) / self.image_std[index % 3];
        let values: Vec<_> = square.iter().enumerate().map(normalized).collect();
        Ok(Array::from_slice(&[1, size as usize, size as usize, 3], &values)?)
    }
}

/// Bicubic, along rows and then along columns with bytes in between, which is how the model's own pipeline rounds.
fn resize(picture: &RgbImage, width: u32, height: u32) -> RgbImage {
    let narrowed = imageops::resize(picture, width, picture.height(), FilterType::CatmullRom);
    imageops::resize(&narrowed, width, height, FilterType::CatmullRom)
}

/// At most `size` pixels each way.
fn middle(picture: &RgbImage, size: u32) -> RgbImage {
    let margin = |len: u32| len.saturating_sub(size) / 2;
    imageops::crop_imm(picture, margin(picture.width()), margin(picture.height()), size, size).to_image()
}

#[cfg(test)]
mod tests {
    use super::*;
    use image::{GrayImage, Luma, Rgb};

    #[test]
    fn the_middle_of_any_shape_is_kept_and_normalized() -> Result<()> {
        let config =
            r#"{"size": {"shortest_edge": 4}, "crop_pct": 0.5, "image_mean": [0.5, 0, 0], "image_std": [0.25, 1, 1]}"#;
        let preprocessor: Preprocessor = serde_json::from_str(config)?;
        for (width, height) in [(48, 16), (1, 1), (1, 5000)] {
            let inside = |x: u32, y: u32| x.abs_diff(width / 2).max(y.abs_diff(height / 2)) < 12;
            let picture =
                RgbImage::from_fn(width, height, |x, y| Rgb(if inside(x, y) { [255, 0, 255] } else { [9; 3] }));
            assert_eq!(preprocessor.apply(&picture)?.as_slice::<f32>()?, [2.0, 0.0, 1.0].repeat(16));
        }
        Ok(())
    }

    #[test]
    fn a_jpeg_that_is_cut_short_is_refused() -> Result<()> {
        let (file, mut plain) = (tempfile::NamedTempFile::new()?, Cursor::new(Vec::new()));
        RgbImage::from_fn(64, 64, |x, y| Rgb([(x * y) as u8; 3])).write_to(&mut plain, ImageFormat::Jpeg)?;
        // A segment with an end marker in it, as a thumbnail has.
        let whole = [&b"\xFF\xD8\xFF\xEF\x00\x04\xFF\xD9"[..], &plain.get_ref()[2..]].concat();
        std::fs::write(&file, [&whole[..], b"a phone's video \xFF\xDA"].concat())?;
        assert_eq!(read(file.path())?.dimensions(), (64, 64));
        std::fs::write(&file, &whole[..whole.len() - 200])?;
        assert_eq!(read(file.path()).unwrap_err().to_string(), "the file is cut short");
        Ok(())
    }

    #[test]
    fn a_file_is_known_by_its_contents() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("picture.jpg");
        GrayImage::from_pixel(2, 1, Luma([7])).save_with_format(&path, ImageFormat::Png)?;
        assert_eq!(read(&path)?, RgbImage::from_pixel(2, 1, Rgb([7; 3])));
        std::fs::write(&path, "<html>")?;
        assert_eq!(read(&path).unwrap_err().to_string(), "this is not a PNG or JPEG file");
        Ok(())
    }
}

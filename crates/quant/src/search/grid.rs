//! The levels that a format's codes stand for.

/// Levels, each with a code.
pub(crate) trait Grid {
    /// The lowest level.
    const LOW: f32;
    /// The highest level.
    const HIGH: f32;
    /// About how far apart the outermost levels are.
    const STEP: f32;

    /// The level nearest to a position.
    fn nearest(position: f32) -> f32;

    /// The code of that level.
    fn code(position: f32) -> u8;
}

/// The whole numbers from `LOW` to `HIGH`. A level's code is its place among them.
pub(crate) struct Integers<const LOW: i32, const HIGH: i32>;

/// Near this number, floats are whole numbers: adding it rounds, and leaves the result in the low bits.
/// Unlike `f32::round`, that is one vector instruction on every processor.
const ROUNDER: f32 = 12_582_912.0;

impl<const LOW: i32, const HIGH: i32> Integers<LOW, HIGH> {
    #[inline(always)]
    fn rounded(position: f32) -> f32 {
        // These comparisons are single instructions; `f32::clamp` has to pass NaN on.
        let position = if position > LOW as f32 { position } else { LOW as f32 };
        (if position < HIGH as f32 { position } else { HIGH as f32 }) + ROUNDER
    }

    /// How far the nearest whole number is above `LOW`.
    #[inline(always)]
    pub(crate) fn index(position: f32) -> u16 {
        Self::rounded(position).to_bits().wrapping_sub(LOW.cast_unsigned()) as u16
    }
}

impl<const LOW: i32, const HIGH: i32> Grid for Integers<LOW, HIGH> {
    const LOW: f32 = LOW as f32;
    const HIGH: f32 = HIGH as f32;
    const STEP: f32 = 1.0;

    #[inline(always)]
    fn nearest(position: f32) -> f32 {
        Self::rounded(position) - ROUNDER
    }

    #[inline(always)]
    fn code(position: f32) -> u8 {
        Self::index(position) as u8
    }
}

//! Plain Rust, which the compiler vectorises as far as the target's baseline allows.
//!
//! Packed weights are little-endian, as GGUF files are, and so are the targets that this back end serves.

use super::{Bytes, Floats, Halves, LANES, Simd};
use bytemuck::cast;
use half::slice::HalfFloatSliceExt;
use std::array::from_fn;

/// The instruction set that every processor has.
#[derive(Clone, Copy)]
pub(crate) struct Portable;

type Ints = [i32; LANES];

/// Defines methods that work element by element, on elements of the given type.
macro_rules! elementwise {
    ($(fn $name:ident($($operand:ident),+): $vector:ty as $elements:ty = $element:expr;)+) => {$(
        #[inline]
        fn $name(self, $($operand: $vector),+) -> $vector {
            $(let $operand: $elements = cast($operand);)+
            let result: $elements = from_fn(|i| {
                $(let $operand = $operand[i];)+
                $element
            });
            cast(result)
        }
    )+};
}

impl Simd for Portable {
    type Float = Floats;
    type Int = Ints;

    const WIDE_SUMS: bool = true;
    const REGISTERS: usize = 4;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    elementwise! {
        fn add(a, b): Floats as Floats = a + b;
        fn sub(a, b): Floats as Floats = a - b;
        fn mul(a, b): Floats as Floats = a * b;
        fn div(a, b): Floats as Floats = a / b;
        fn mul_add(a, b, c): Floats as Floats = a * b + c;
        fn max(a, b): Floats as Floats = if a > b { a } else { b };
        fn min(a, b): Floats as Floats = if a < b { a } else { b };
        fn if_less(a, b, then, otherwise): Floats as Floats = if a < b { then } else { otherwise };
        fn and(a, b): Ints as Ints = a & b;
        fn or(a, b): Ints as Ints = a | b;
        fn add_bytes(a, b): Ints as Bytes = a.wrapping_add(b);
        fn xor(a, b): Ints as Ints = a ^ b;
        fn add_words(a, b): Ints as [u16; 2 * LANES] = a.wrapping_add(b);
        fn mul_words(a, b): Ints as [u16; 2 * LANES] = a.wrapping_mul(b);
        fn mul_words_upper(a, b): Ints as [u16; 2 * LANES] = ((u32::from(a) * u32::from(b)) >> 16) as u16;
        fn add_lanes(a, b): Ints as Ints = a.wrapping_add(b);
        fn sub_lanes(a, b): Ints as Ints = a.wrapping_sub(b);
        fn max_lanes(a, b): Ints as Ints = a.max(b);
        fn upper_bytes(a): Ints as [i16; 2 * LANES] = a >> 8;
    }

    #[inline]
    fn splat(self, value: f32) -> Floats {
        [value; LANES]
    }

    #[inline]
    fn load(self, from: &Floats) -> Floats {
        *from
    }

    fn load_f16(self, from: &Halves) -> Floats {
        let mut floats = [0.0; LANES];
        cast::<_, [half::f16; LANES]>(*from).convert_to_f32_slice(&mut floats);
        floats
    }

    #[inline]
    fn load_bf16(self, from: &Halves) -> Floats {
        cast::<_, [u16; LANES]>(*from).map(|bits| f32::from_bits(u32::from(bits) << 16))
    }

    #[inline]
    fn store(self, a: Floats) -> Floats {
        a
    }

    fn store_f16(self, a: Floats) -> Halves {
        cast(a.map(half::f16::from_f32))
    }

    #[inline]
    fn sum_each(self, vectors: [Floats; 4]) -> [f32; 4] {
        vectors.map(|lanes| lanes.iter().sum())
    }

    #[inline]
    fn to_bits(self, a: Floats) -> Ints {
        cast(a)
    }

    #[inline]
    fn as_float(self, bits: Ints) -> Floats {
        cast(bits)
    }

    #[inline]
    fn to_float(self, a: Ints) -> Floats {
        from_fn(|i| a[i] as f32)
    }

    #[inline]
    fn splat_int(self, value: i32) -> Ints {
        [value; LANES]
    }

    #[inline]
    fn load_int(self, from: &Bytes) -> Ints {
        cast(*from)
    }

    #[inline]
    fn store_int(self, a: Ints) -> Bytes {
        cast(a)
    }

    #[inline]
    fn widen_bytes(self, from: &[u8; LANES]) -> Ints {
        from.map(i32::from)
    }

    #[inline]
    fn narrow_lanes(self, a: Ints, b: Ints) -> Ints {
        cast([a, b].map(|lanes| lanes.map(|lane| lane as i16)))
    }

    #[inline]
    fn narrow_words(self, a: Ints) -> Halves {
        cast::<_, [i16; 2 * LANES]>(a).map(|word| word as u8)
    }

    #[inline]
    fn shift_left(self, a: Ints, bits: usize) -> Ints {
        from_fn(|i| a[i] << bits)
    }

    #[inline]
    fn shift_right(self, a: Ints, bits: usize) -> Ints {
        from_fn(|i| (a[i] as u32 >> bits) as i32)
    }

    #[inline]
    fn shift_right_signed(self, a: Ints, bits: usize) -> Ints {
        from_fn(|i| a[i] >> bits)
    }

    #[inline(never)]
    fn shuffle(self, table: Ints, indices: Ints) -> Ints {
        let (table, indices): (Bytes, Bytes) = (cast(table), cast(indices));
        cast::<Bytes, _>(from_fn(|i| table[i / 16 * 16 + usize::from(indices[i] % 16)]))
    }

    #[inline(never)]
    fn dot_bytes(self, sum: Ints, codes: Ints, values: Ints) -> Ints {
        // A product of bytes fits a word, and every vector unit multiplies words.
        let (codes, values): ([u16; 2 * LANES], [i16; 2 * LANES]) = (cast(codes), cast(values));
        let even: Ints = cast::<[i16; 2 * LANES], _>(from_fn(|i| (codes[i] & 0xff) as i16 * (values[i] << 8 >> 8)));
        let odd: Ints = cast::<[i16; 2 * LANES], _>(from_fn(|i| (codes[i] >> 8) as i16 * (values[i] >> 8)));
        let both = |words: i32| (words >> 16) + (words << 16 >> 16);
        from_fn(|i| sum[i].wrapping_add(both(even[i]) + both(odd[i])))
    }

    #[inline(never)]
    fn dot_words(self, sum: Ints, a: Ints, b: Ints) -> Ints {
        let (a, b): ([i16; 2 * LANES], [i16; 2 * LANES]) = (cast(a), cast(b));
        let product = |i: usize| i32::from(a[i]) * i32::from(b[i]);
        from_fn(|i| sum[i].wrapping_add(product(2 * i)).wrapping_add(product(2 * i + 1)))
    }
}

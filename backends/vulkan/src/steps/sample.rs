//! Sampling, for `shaders/sample`.

use super::call::Use::{Read, Write};
use super::encoder::Encoder;
use super::no_shader;
use crate::hardware::BASE_THREADS;
use tensorite_base::{DType, Result, View, sampling::BLOCK};

pub(super) fn encode(encoder: &mut Encoder, inputs: &[View], output: &View) -> Result<()> {
    if !inputs.iter().all(View::has_dense_rows) {
        return Err(no_shader("sampling from rows with gaps"));
    }
    let (hardware, rows, width) = (encoder.hardware, output.shape[0], inputs[0].shape[1]);
    let blocks = width.div_ceil(BLOCK);
    let (masked, maxima) =
        (encoder.scratch(DType::F32, &[rows, blocks * BLOCK])?, encoder.scratch(DType::I64, &[rows, blocks])?);
    let views = [&inputs[0], &inputs[1], &inputs[2], output, &masked, &maxima];
    let [first, second] = [Write, Read].map(|scratch| -> Result<_> {
        let mut call = encoder.call();
        call.mark("ARGS");
        for (view, how) in views.into_iter().zip([Read, Read, Read, Write, scratch, scratch]) {
            call.address(view, how).number(view.strides[0])?;
        }
        call.number(width)?;
        Ok(call)
    });
    let (mut first, team) = (first?, hardware.subgroup.min(16));
    first.set("TEAM", team);
    encoder.dispatch(
        "sample/blocks",
        first,
        BASE_THREADS,
        rows.saturating_mul(blocks.div_ceil(BASE_THREADS / team)),
    )?;
    encoder.dispatch("sample/draw", second?, hardware.threads_for(width), rows)
}

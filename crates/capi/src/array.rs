//! `tensorite_evaluator`, and the values that are lazy arrays.

use crate::arguments::{Items, Out, Room, Versioned, required};
use crate::session::{SessionOptions, session};
use crate::status::{Status, create, free, give, status};
use crate::types::{Type, check_size};
use crate::value::{Operand, ValueHandle, ValueOut};
use crate::{device::DeviceHandle, memory::owned, tensor::contents};
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use tensorite::{Array, Error, Evaluator, Lazy, Result, value_and_grad};

#[unsafe(no_mangle)]
extern "C" fn tensorite_evaluator_new(
    handles: Items<Option<&DeviceHandle>>,
    count: usize,
    options: Option<Versioned<SessionOptions>>,
    out: Out<Box<Evaluator>>,
) -> Status {
    create(out, "evaluator", || session(handles, count, options).map(Evaluator::with_session))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_evaluator_free(evaluator: Option<Box<Evaluator>>) {
    free(evaluator);
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_array_new(
    evaluator: Option<&Evaluator>,
    ty: Option<&Type>,
    data: Items<u8>,
    bytes: usize,
    out: ValueOut,
) -> Status {
    give(out, "array", || {
        let (evaluator, ty) = (required(evaluator, "evaluator")?, required(ty, "type")?.get()?);
        Ok(Operand::owned(evaluator.array(Array::from_bytes(ty.dtype, &ty.shape, contents(ty, data, bytes)?)?)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensorite_array_free(array: *mut Operand) {
    // SAFETY: the caller passes null or a living value, and an array, which is a box, only once.
    free(unsafe { matches!(array.as_ref(), Some(Operand::Array(_))).then(|| Box::from_raw(array)) });
}

fn arrays(handles: Items<ValueHandle>, count: usize, name: &str) -> Result<Vec<Lazy>> {
    handles.handles(count, name)?.into_iter().map(|handle| handle.array().cloned()).collect()
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_array_evaluate(handles: Items<ValueHandle>, count: usize) -> Status {
    status(|| {
        let arrays = arrays(handles, count, "arrays")?;
        arrays.first().map_or(Ok(()), |first| first.evaluator().evaluate(&arrays))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_array_read(array: ValueHandle, data: Room<u8>, bytes: usize) -> Status {
    status(|| {
        let array = required(array, "array")?.array()?;
        // A run that fails must leave the caller's memory as it was.
        check_size(array.ty(), bytes).and_then(|()| array.evaluate())?;
        array.read_bytes(data.take(bytes, "data")?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_array_text(array: ValueHandle, text: Out<NonNull<u8>>) -> Status {
    give(text, "text", || Ok(owned(required(array, "array")?.array()?.to_array()?.to_string().as_bytes())?.0))
}

/// `tensorite_array_function`.
type Function = unsafe extern "C" fn(*mut c_void, *const *const Operand, *mut *mut Operand) -> Status;

#[unsafe(no_mangle)]
unsafe extern "C" fn tensorite_array_grad<'g>(
    function: Option<Function>,
    user: *mut c_void,
    arguments: Items<ValueHandle>,
    count: usize,
    result: ValueOut<'_, 'g>,
    gradients: Option<NonNull<&'g Operand<'g>>>,
) -> Status {
    give(result, "result", || {
        let (function, gradients) = (required(function, "function")?, required(gradients, "gradients")?);
        let (mut values, found) = value_and_grad(&arrays(arguments, count, "arguments")?, |marked| {
            let lent = Vec::from_iter(marked.iter().cloned().map(Operand::Array));
            let (pointers, mut made) = (Vec::from_iter(lent.iter().map(ptr::from_ref)), ptr::null_mut());
            // SAFETY: the caller passes a function of this type, which gives null or a living value if it succeeds.
            let array = match unsafe { function(user, pointers.as_ptr(), &raw mut made) } {
                // SAFETY: as above.
                0 => required(unsafe { made.as_ref() }, "the function's result")?.array()?.clone(),
                status => return Err(Error::invalid(format!("the function has failed, with the status {status}"))),
            };
            if !pointers.contains(&made.cast_const()) {
                // SAFETY: it is an array that was handed over.
                unsafe { tensorite_array_free(made) };
            }
            Ok(vec![array])
        })?;
        for (index, gradient) in found.into_iter().enumerate() {
            // SAFETY: the caller has room for a gradient for each argument.
            unsafe { gradients.add(index).write(Operand::owned(gradient)) };
        }
        Ok(Operand::owned(values.remove(0)))
    })
}

use super::watched::{Watched, WatchedBackend};
use super::*;
use std::sync::atomic::Ordering::Relaxed;

#[test]
fn a_device_with_no_host_memory_offers_none() {
    let device = Ggml::new().device;
    assert!((device.host_buffer_type)(device).is_none());
}

#[test]
fn a_host_buffer_is_the_devices_memory_or_else_ordinary() {
    for (size, direct) in [(100, 1), (Watched::MOST_HOST_BYTES + 1, 0)] {
        let watched = Watched::new();
        let ggml = Ggml::on(WatchedBackend(Arc::clone(&watched)), usage::COMPUTE);
        let host_type = (ggml.device.host_buffer_type)(ggml.device).unwrap();
        assert!(host_type.is_host.unwrap()(host_type) && !(ggml.device.supports_buffer_type)(ggml.device, host_type));
        assert!((host_type.allocate)(host_type, usize::MAX).is_null());
        // SAFETY: the buffer is ours until it is freed, and all bytes lie in it.
        unsafe {
            let buffer = &*(host_type.allocate)(host_type, size);
            let (functions, mut read) = (&buffer.functions, [0; 4]);
            let base = functions.base.unwrap()(buffer);
            assert_eq!((watched.host_allocations.load(Relaxed), base % (host_type.alignment)(host_type)), (direct, 0));
            let last = Tensor { buffer: Some(buffer), address: base + size - 16, ..ggml.tensor(op::NONE, &[], 0) };
            functions.clear.unwrap()(buffer, 9);
            functions.set_tensor.unwrap()(buffer, &last, [1, 2].as_ptr(), 13, 2);
            functions.get_tensor.unwrap()(buffer, &last, read.as_mut_ptr(), 12, 4);
            assert_eq!([read, *ptr::with_exposed_provenance(base + size - 4)], [[9, 1, 2, 9]; 2]);
            functions.free.unwrap()(buffer);
        }
    }
}

#[test]
fn weights_are_kept_out_of_host_buffers() {
    let ggml = Ggml::on(WatchedBackend(Watched::new()), usage::COMPUTE);
    let host_type = (ggml.device.host_buffer_type)(ggml.device).unwrap();
    let own_type = (ggml.device.buffer_type)(ggml.device);
    for (buffer_type, size, expected) in [(host_type, 0, false), (host_type, 16, true), (own_type, 0, true)] {
        // SAFETY: `new_buffer` never frees what it makes.
        let buffer = unsafe { new_buffer(buffer_type, BufferFunctions::default(), ptr::null_mut(), size).as_ref() };
        let weight = keep(Tensor { buffer, ..ggml.tensor(op::NONE, &[], 0) });
        assert_eq!(ggml.supports(&ggml.tensor(op::SQR, &[weight], 0)), expected);
    }
}

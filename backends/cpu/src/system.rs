//! What Linux offers: hints for placing threads and pages, and the use of AMX. Other systems go without.

#[cfg(target_os = "linux")]
pub(crate) use linux::*;
#[cfg(not(target_os = "linux"))]
pub(crate) use other::*;

#[cfg(target_os = "linux")]
mod linux {
    use libc::{CPU_ISSET, CPU_SET, cpu_set_t};
    use memmap2::{Advice, MmapMut};

    const MOST_CORES: usize = 8 * size_of::<cpu_set_t>();

    /// None if the system does not tell.
    pub(crate) fn allowed_cores() -> Vec<usize> {
        // SAFETY: a set is plain bits, the call gets its size, and every core is within it.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::sched_getaffinity(0, size_of::<cpu_set_t>(), &mut set);
            (0..MOST_CORES).filter(|&core| CPU_ISSET(core, &set)).collect()
        }
    }

    pub(crate) fn keep_to_cores(cores: &[usize]) {
        // SAFETY: as above.
        unsafe {
            let mut set = std::mem::zeroed();
            cores.iter().filter(|&&core| core < MOST_CORES).for_each(|&core| CPU_SET(core, &mut set));
            libc::sched_setaffinity(0, size_of::<cpu_set_t>(), &set);
        }
    }

    pub(crate) fn current_core() -> Option<usize> {
        // SAFETY: it has no arguments.
        unsafe { libc::sched_getcpu() }.try_into().ok()
    }

    /// Asks the kernel to save AMX's registers for this process. It refuses if a thread's signal stack is too small.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn permit_tiles() -> bool {
        const ARCH_REQ_XCOMP_PERM: usize = 0x1023;
        const XFEATURE_XTILEDATA: usize = 18;
        // SAFETY: it touches no memory.
        let permitted = unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) } == 0;
        if !permitted {
            tracing::info!("the kernel does not permit AMX: {}", std::io::Error::last_os_error());
        }
        permitted
    }

    pub(crate) fn advise_huge_pages(map: &MmapMut, start: usize, len: usize, wanted: bool) {
        // A kernel without huge pages refuses either advice.
        let _ = map.advise_range(if wanted { Advice::HugePage } else { Advice::NoHugePage }, start, len);
    }

    /// Pages of a mapping that are not resident yet will come from this node, while it has any.
    pub(crate) fn prefer_node(mapping: &[u8], node: usize) {
        const WORD: usize = libc::c_ulong::BITS as usize;
        // The kernel reads one bit less than it is told.
        let mut mask: Vec<libc::c_ulong> = vec![0; node / WORD + 2];
        mask[node / WORD] = 1 << (node % WORD);
        let (mode, bits) = (libc::MPOL_PREFERRED as libc::c_ulong, mask.len() * WORD);
        // SAFETY: it changes no contents, and reads only the mask.
        let failed = unsafe {
            libc::syscall(libc::SYS_mbind, mapping.as_ptr(), mapping.len(), mode, mask.as_ptr(), bits, 0usize)
        };
        if failed != 0 {
            tracing::warn!("weights cannot be placed on NUMA node {node}: {}", std::io::Error::last_os_error());
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod other {
    pub(crate) fn allowed_cores() -> Vec<usize> {
        Vec::new()
    }

    pub(crate) fn keep_to_cores(_: &[usize]) {}

    pub(crate) fn current_core() -> Option<usize> {
        None
    }

    #[cfg(target_arch = "x86_64")]
    pub(crate) fn permit_tiles() -> bool {
        false
    }

    pub(crate) fn advise_huge_pages(_: &memmap2::MmapMut, _: usize, _: usize, _: bool) {}

    pub(crate) fn prefer_node(_: &[u8], _: usize) {}
}

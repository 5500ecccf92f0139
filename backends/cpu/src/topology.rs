//! Which cores this process may use, how fast they are and which memory is near them, as plain data.
//!
//! With several NUMA nodes, each takes a share of every matrix's rows. A page lies on the node whose thread first
//! wrote it, so that node's threads load its share, and later they take its tasks first.

use crate::system;
use std::ops::Range;
use std::path::Path;
use std::{fs, thread};
use tensorite_base::{Error, Result};

/// A core with less than this share of the fastest one's capacity holds up a step by more than it adds.
const LEAST_CAPACITY: f64 = 0.4;

#[derive(Debug, PartialEq)]
pub(crate) struct Topology {
    /// The usable cores of each node that has any. Where the system does not tell, it is one empty list.
    nodes: Vec<Vec<usize>>,
    /// How many threads compute, unless the user says.
    pub threads: usize,
    /// The node on which the user wants all buffers.
    pub memory_node: Option<usize>,
}

/// The numbers of a file such as `0-3,8`, or none if it is missing.
fn list(path: &Path) -> Vec<usize> {
    let text = fs::read_to_string(path).unwrap_or_default();
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    text.trim().split(',').filter_map(range).flatten().collect()
}

impl Topology {
    pub(crate) fn of_this_machine(memory_node: Option<usize>) -> Result<Self> {
        // The standard library counts the cores that affinity and container quotas leave to this process.
        let quota = thread::available_parallelism().map_or(1, usize::from);
        Self::read(Path::new("/sys/devices/system"), &system::allowed_cores(), quota, memory_node)
    }

    /// From Linux's description of the machine. Where there is none, it is one node of equal cores.
    fn read(root: &Path, allowed: &[usize], quota: usize, memory_node: Option<usize>) -> Result<Self> {
        if let Some(node) = memory_node {
            let known = list(&root.join("node/has_memory"));
            if !known.contains(&node) {
                return Err(Error::invalid(format!("there is no NUMA node {node}; those with memory are {known:?}")));
            }
        }
        let capacity = |core: &usize| list(&root.join(format!("cpu/cpu{core}/cpu_capacity"))).pop().unwrap_or(0) as f64;
        let capacities: Vec<_> = allowed.iter().map(capacity).collect();
        let least = LEAST_CAPACITY * capacities.iter().copied().fold(0.0, f64::max);
        let fast = capacities.iter().filter(|&&own| own >= least).count();

        let cores = |node| {
            let all = list(&root.join(format!("node/node{node}/cpulist")));
            Some(Vec::from_iter(all.into_iter().filter(|core| allowed.contains(core)))).filter(|own| !own.is_empty())
        };
        let mut nodes: Vec<_> = list(&root.join("node/has_cpu")).into_iter().filter_map(cores).collect();
        if nodes.len() < 2 || memory_node.is_some() {
            nodes = vec![allowed.to_vec()];
        }
        Ok(Self { nodes, threads: if fast > 0 { fast.min(quota) } else { quota }, memory_node })
    }

    #[cfg(test)]
    pub(crate) fn made_up(nodes: &[&[usize]]) -> Self {
        Self { nodes: nodes.iter().map(|cores| cores.to_vec()).collect(), threads: 3, memory_node: None }
    }

    pub(crate) fn nodes(&self) -> usize {
        self.nodes.len()
    }

    /// A node's part of `0..len`, in proportion to its cores.
    pub(crate) fn share(&self, node: usize, len: usize) -> Range<usize> {
        if self.nodes.len() == 1 {
            return 0..len;
        }
        let before = |node| self.nodes[..node].iter().map(Vec::len).sum::<usize>() as u128;
        let edge = |node| (len as u128 * before(node)).div_ceil(before(self.nodes.len())) as usize;
        edge(node)..edge(node + 1)
    }

    /// The node of the core that runs this thread now.
    pub(crate) fn current_node(&self) -> usize {
        let core = if self.nodes.len() > 1 { system::current_core() } else { None };
        core.and_then(|core| self.nodes.iter().position(|cores| cores.contains(&core))).unwrap_or(0)
    }

    /// Keeps this new thread, one of `threads`, on a node's cores. With one node, it keeps the cores that it inherited
    /// unless they are too few, as when llama.cpp has pinned the thread that starts ours.
    pub(crate) fn settle_on(&self, node: usize, threads: usize) {
        if self.nodes.len() > 1 || system::allowed_cores().len() < threads.min(self.nodes[node].len()) {
            system::keep_to_cores(&self.nodes[node]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(files: &[(&str, &str)], allowed: Range<usize>, memory_node: Option<usize>) -> Result<Topology> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        Topology::read(root.path(), &Vec::from_iter(allowed), 12, memory_node)
    }

    /// Two sockets with two threads a core, and a node of high-bandwidth memory.
    const SERVER: &[(&str, &str)] = &[
        ("node/has_cpu", "0-1"),
        ("node/has_memory", "0-1,3"),
        ("node/node0/cpulist", "0-3,8-11"),
        ("node/node1/cpulist", "4-7,12-15"),
    ];

    #[test]
    fn nodes_share_in_proportion_to_the_cores_that_are_allowed() {
        let shares = |allowed| {
            let topology = read(SERVER, allowed, None).unwrap();
            Vec::from_iter((0..topology.nodes()).map(|node| topology.share(node, 100).len()))
        };
        assert_eq!([shares(0..16), shares(3..7), shares(4..8)], [vec![50, 50], vec![25, 75], vec![100]]);
    }

    #[test]
    fn a_chosen_node_takes_all_weights_and_must_exist() {
        let topology = read(SERVER, 0..16, Some(3)).unwrap();
        assert_eq!((topology.nodes(), topology.memory_node, topology.threads), (1, Some(3), 12));
        assert!(read(SERVER, 0..16, Some(2)).unwrap_err().to_string().contains("[0, 1, 3]"));
    }

    #[test]
    fn threads_of_a_pinned_caller_get_all_cores_back() {
        let all = system::allowed_cores();
        let Some(&first) = all.first() else { return eprintln!("skipped: affinity is unknown here") };
        let topology = Topology::read(tempfile::tempdir().unwrap().path(), &all, all.len(), None).unwrap();
        let cores_of_a_thread = |threads| {
            let settle = || {
                system::keep_to_cores(&[first]);
                topology.settle_on(0, threads);
                system::allowed_cores()
            };
            thread::scope(|scope| scope.spawn(settle).join().unwrap())
        };
        assert_eq!([cores_of_a_thread(1), cores_of_a_thread(2)], [vec![first], all.clone()]);
    }

    #[test]
    fn a_phones_little_cores_are_left_out_and_a_laptops_efficient_ones_are_not() {
        let threads = |capacities: &[&str], allowed| {
            let paths = Vec::from_iter((0..capacities.len()).map(|core| format!("cpu/cpu{core}/cpu_capacity")));
            let files = Vec::from_iter(paths.iter().map(String::as_str).zip(capacities.iter().copied()));
            read(&files, allowed, None).unwrap().threads
        };
        let phone = ["280", "280", "280", "855", "855", "855", "855", "1024"];
        assert_eq!([threads(&phone, 0..8), threads(&phone, 0..3)], [5, 3]);
        assert_eq!(threads(&["1024", "1024", "640", "640"], 0..4), 4);
        assert_eq!([threads(&[], 0..6), threads(&[], 0..0)], [6, 12]);
    }
}

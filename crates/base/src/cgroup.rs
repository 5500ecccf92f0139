//! The memory that Linux's control groups allow this process.
//!
//! systemd, Slurm and containers put a process in a group within groups, and any of them may have the limit.

use crate::DeviceMemory;
use std::{fs, path::Path};

/// The least limit of this process's group and those around it, and the least room that one leaves. The file cache
/// counts as room, since it gives way.
pub fn cgroup_memory() -> Option<DeviceMemory> {
    below(Path::new("/"))
}

fn below(root: &Path) -> Option<DeviceMemory> {
    let read = |name| fs::read(root.join(name)).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let (groups, mounts) = (read("proc/self/cgroup")?, read("proc/self/mountinfo")?);
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    let mut found = Vec::new();
    // `ID:CONTROLLERS:GROUP`, with no controllers in version 2.
    for (controllers, group) in groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')) {
        // `ID PARENT DEVICE TOP POINT ... - TYPE SOURCE OPTIONS`. In a container, the top may be its own group.
        for fields in mounts.lines().map(|line| Vec::from_iter(line.split(' '))) {
            let [_, _, _, top, point, .., kind, _, options] = fields[..] else { continue };
            let is_its = match kind {
                "cgroup2" => controllers.is_empty(),
                _ => kind == "cgroup" && has_memory(controllers) && has_memory(options),
            };
            // The table of mounts escapes the backslashes that systemd's names have.
            if is_its && let Ok(group) = Path::new(group).strip_prefix(top.replace("\\134", "\\")) {
                let point = root.join(point.trim_start_matches('/'));
                found.extend(group.ancestors().filter_map(|group| of_group(&point.join(group))));
            }
        }
    }
    found.into_iter().reduce(|a, b| DeviceMemory::new(a.free.min(b.free), a.total.min(b.total)))
}

fn of_group(folder: &Path) -> Option<DeviceMemory> {
    let read = |name| fs::read_to_string(folder.join(name)).unwrap_or_default();
    let statistics = read("memory.stat");
    let statistic =
        |key| statistics.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse::<u64>().ok());
    // Above `memory.high`, a process is all but stopped. Version 1 also tells the limits of groups that are out of sight.
    let limits = ["memory.max", "memory.high", "memory.limit_in_bytes"].map(|name| read(name).trim().parse().ok());
    let limit = limits.into_iter().chain([statistic("hierarchical_memory_limit")]).flatten().min()?;
    let held = statistic("anon").or(statistic("total_rss")).unwrap_or(0);
    let shared = statistic("total_shmem").or(statistic("shmem")).unwrap_or(0);
    Some(DeviceMemory::new(limit.saturating_sub(held).saturating_sub(shared), limit))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The room and the limit, on a system with these groups, this mount, and these files below `/groups`.
    fn seen(groups: &str, mount: &str, files: &[(&str, &str)]) -> Option<(u64, u64)> {
        let root = tempfile::tempdir().unwrap();
        let mounts = format!("1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:2 {mount}\n");
        let files = files.iter().map(|(name, text)| (format!("groups/{name}"), *text));
        for (name, text) in files.chain([("proc/self/cgroup".into(), groups), ("proc/self/mountinfo".into(), &*mounts)])
        {
            fs::create_dir_all(root.path().join(&name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        below(root.path()).map(|memory| (memory.free, memory.total))
    }

    #[test]
    fn version_2_is_limited_by_any_group_around_the_process() {
        let seen = |files: &[_]| seen("0::/job/step/task\n", "/ /groups rw shared:9 - cgroup2 cgroup2 rw", files);
        let job = [("job/memory.max", "1000\n"), ("job/memory.stat", "anon_thp 7\nanon 300\nfile 500\nshmem 50\n")];
        assert_eq!(seen(&[("job/step/memory.max", "max\n"), ("other/memory.max", "5\n")]), None);
        assert_eq!(seen(&job), Some((650, 1000)));
        assert_eq!(seen(&[job[0], job[1], ("job/step/task/memory.high", "800\n")]), Some((650, 800)));
    }

    #[test]
    fn version_1_is_found_beside_version_2_and_in_a_container() {
        let groups = "4:cpu:/\n3:memory:/slurm/job\n0::/\n";
        let files =
            [("slurm/job/memory.limit_in_bytes", "1000\n"), ("slurm/job/memory.stat", "rss 1\ntotal_rss 300\n")];
        assert_eq!(seen(groups, "/ /groups rw - cgroup cgroup rw,memory", &files), Some((700, 1000)));
        let files =
            [("memory.limit_in_bytes", "9223372036854771712\n"), ("memory.stat", "hierarchical_memory_limit 90")];
        assert_eq!(seen(groups, "/slurm/job /groups rw - cgroup cgroup rw,memory", &files), Some((90, 90)));
    }
}

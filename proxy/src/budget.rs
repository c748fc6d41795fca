//! Divides the memory and the descriptors that the process may use among its parts.

use std::path::Path;

use namegate_sandbox::InstanceLimits;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::settings::Settings;

const MIB: usize = 1 << 20;
/// A listener's socket, a worker's copy of it, and two spares.
const DESCRIPTORS_PER_SOCKET: usize = 4;
/// One for each of the two questions that a backend is asked.
pub const DESCRIPTORS_PER_PROBE: usize = 2;
const MIN_BACKEND_SOCKETS: usize = 8;
/// With fewer on a worker, a few slow queries hold them all, and lose them before the reply comes.
const ADVISED_BACKEND_SOCKETS: usize = 32;

#[derive(Clone, Copy)]
pub struct Budget {
    memory_bytes: usize,
    descriptors: usize,
    pub client_connections: usize,
    /// For the admin socket, and as many again for the metrics address.
    pub http_connections: usize,
    /// The most descriptors that backends' health checks have at once.
    pub probe_descriptors: usize,
    /// For backends' sockets and their health checks together.
    outgoing_descriptors: usize,
    pub unsent_bytes: usize,
    pub policies: InstanceLimits,
}

impl Budget {
    /// Also raises the descriptor limit as far as it may go.
    pub fn of_this_process(settings: &Settings) -> Self {
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit {
                current: maximum,
                maximum,
            },
        );
        let limit = |resource| {
            getrlimit(resource)
                .current
                .map_or(usize::MAX, |it| it as usize)
        };
        let descriptors = limit(Resource::Nofile);
        let address_space = limit(Resource::As);
        let memory_bytes = memory_limit(Path::new("/")).min(address_space);

        let limits = &settings.limits;
        let client_connections = (limits.connections.0 as usize).min(descriptors / 2);
        let protocols: usize = settings.listen.iter().map(|it| it.protocols.len()).sum();
        let listeners = protocols * settings.workers * DESCRIPTORS_PER_SOCKET;
        // Half of it is for the two HTTP sockets, and half for the state and the compiler.
        let kept_back = (descriptors / 8).clamp(32, 1024);
        Self {
            memory_bytes,
            descriptors,
            client_connections,
            http_connections: kept_back / 4,
            probe_descriptors: (descriptors / 8).clamp(DESCRIPTORS_PER_PROBE, 1 << 20),
            outgoing_descriptors: descriptors
                .saturating_sub(client_connections + listeners + kept_back),
            unsent_bytes: match limits.unsent_mb {
                Some(megabytes) => megabytes.0 as usize * MIB,
                None => (memory_bytes / 16).clamp(4 * MIB, 128 * MIB),
            },
            policies: InstanceLimits {
                workers: settings.workers,
                memory_bytes: match limits.policy_memory_mb {
                    Some(megabytes) => megabytes.0 as usize * MIB,
                    None => memory_bytes / 4,
                },
                address_space_bytes: address_space / 2,
                each: settings.module_limits(),
            },
        }
    }

    /// How many sockets each worker may have to this many backends.
    pub fn backend_sockets(&self, backends: usize) -> usize {
        let probes = (DESCRIPTORS_PER_PROBE * backends).min(self.probe_descriptors);
        (self.outgoing_descriptors.saturating_sub(probes) / self.policies.workers)
            .max(MIN_BACKEND_SOCKETS)
    }

    pub fn log(&self) {
        tracing::info!(
            memory_mb = self.memory_bytes / MIB,
            unsent_mb = self.unsent_bytes / MIB,
            policy_memory_mb = self.policies.memory_bytes / MIB,
            descriptors = self.descriptors,
            client_connections = self.client_connections,
            backend_sockets = self.outgoing_descriptors,
            "budget"
        );
        let sockets = self.backend_sockets(0);
        if sockets < ADVISED_BACKEND_SOCKETS {
            tracing::warn!(
                "the limit of {} descriptors leaves each worker {sockets} sockets to backends, so \
                 slow queries may fail. Raise it with `ulimit -n` or LimitNOFILE, or lower \
                 `limits.connections` or `workers`.",
                self.descriptors
            );
        }
    }
}

/// The lowest limit of this process's cgroup and of those above it, or else the machine's memory.
fn memory_limit(root: &Path) -> usize {
    let read = |path: &Path| std::fs::read_to_string(path).unwrap_or_default();
    let machine = read(&root.join("proc/meminfo"));
    let mut words = machine
        .split_whitespace()
        .skip_while(|word| *word != "MemTotal:");
    let kibibytes = words.nth(1).and_then(|word| word.parse::<usize>().ok());
    let mut lowest = kibibytes.map_or(usize::MAX, |count| count << 10);
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let (mount, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let limit = read(&root.join(mount).join(group).join(file));
            lowest = lowest.min(limit.trim().parse().unwrap_or(usize::MAX));
        }
    }
    lowest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_memory_limit_is_the_lowest_of_the_machine_and_the_cgroups_above_the_process() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
            memory_limit(root.path())
        };
        assert_eq!(
            write("proc/meminfo", "MemTotal:  4096 kB\nMemFree: 1 kB\n"),
            4 * MIB
        );
        write("proc/self/cgroup", "4:memory:/old\n0::/pods/one\n");
        assert_eq!(write("sys/fs/cgroup/pods/one/memory.max", "max\n"), 4 * MIB);
        assert_eq!(write("sys/fs/cgroup/pods/memory.max", "3000\n"), 3000);
        assert_eq!(write("sys/fs/cgroup/memory.max", "2000\n"), 2000);
        assert_eq!(
            write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "1000\n"),
            1000
        );
    }
}

//! Another network namespace, across a veth. Loopback hides what a real link does to ports and to
//! send buffers.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use anyhow::ensure;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

pub struct FarNetwork {
    /// The namespace lasts until its input ends.
    holder: Child,
    /// The third byte of its addresses.
    number: u8,
}

/// Whether this process is root in a network namespace of its own, and so may add links.
pub fn is_private() -> bool {
    let namespace = |process| std::fs::read_link(format!("/proc/{process}/ns/net")).ok();
    rustix::process::geteuid().is_root() && namespace("self") != namespace("1")
}

impl FarNetwork {
    pub fn new() -> anyhow::Result<Self> {
        static MADE: AtomicU8 = AtomicU8::new(0);
        let number = MADE.fetch_add(1, Relaxed);
        let holder = Command::new("unshare")
            .args(["--net", "cat"])
            .stdin(Stdio::piped())
            .spawn()?;
        let id = holder.id();
        let network = Self { holder, number };
        while std::fs::read_to_string(format!("/proc/{id}/comm"))? != "cat\n" {
            std::thread::sleep(Duration::from_millis(1));
        }
        shell(&format!(
            "ip link add near{number} type veth peer name far netns {id}
            ip address add {}/24 dev near{number}
            ip link set near{number} up",
            network.near()
        ))?;
        network.inside(|| {
            shell(&format!(
                "ip link set lo up
                ip address add {}/24 dev far
                ip link set far up
                ip route add local {}/25 dev lo
                echo 1 >/proc/sys/net/ipv4/conf/far/arp_ignore
                echo 2 >/proc/sys/net/ipv4/conf/far/arp_announce",
                network.far(),
                network.silent(0)
            ))
        })?;
        Ok(network)
    }

    /// This side's address.
    pub fn near(&self) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, self.number, 1)
    }

    pub fn far(&self) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, self.number, 2)
    }

    /// One of 127 more addresses on the far side, which can send but answer no ARP.
    pub fn silent(&self, index: u8) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, self.number, 128 + index)
    }

    /// The sockets, threads and programs that `work` makes are on the far side.
    pub fn inside<T: Send>(
        &self,
        work: impl FnOnce() -> anyhow::Result<T> + Send,
    ) -> anyhow::Result<T> {
        let namespace = File::open(format!("/proc/{}/ns/net", self.holder.id()))?;
        let enter_and_work = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            work()
        };
        std::thread::scope(|scope| {
            scope
                .spawn(enter_and_work)
                .join()
                .expect("it does not panic")
        })
    }

    /// This side's connections to the far side that are in TIME_WAIT.
    pub fn waiting_ports(&self) -> anyhow::Result<usize> {
        let sockets = shell(&format!("ss -Htn state time-wait dst {}", self.far()))?;
        Ok(sockets.lines().count())
    }
}

impl Drop for FarNetwork {
    fn drop(&mut self) {
        let _ = shell(&format!("ip link delete near{}", self.number));
        let _ = self.holder.wait();
    }
}

fn shell(script: &str) -> anyhow::Result<String> {
    let output = Command::new("sh").args(["-ec", script]).output()?;
    ensure!(
        output.status.success(),
        "{script}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

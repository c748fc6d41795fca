//! What Linux says of processes and cores.

use std::fmt::Display;
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// One core for the program under test, and one for the load and the backend.
#[derive(Clone, Copy)]
pub struct Cores {
    pub subject: usize,
    pub load: usize,
}

impl Cores {
    pub fn find() -> anyhow::Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let cores: Vec<usize> = (0..CpuSet::MAX_CPU)
            .filter(|core| allowed.is_set(*core))
            .collect();
        ensure!(cores.len() >= 2, "the benchmark needs two cores");
        // The first and the last are least likely to be two threads of one core.
        Ok(Self {
            subject: cores[cores.len() - 1],
            load: cores[0],
        })
    }
}

/// Pins this thread, and whatever it starts from now on.
pub fn pin(cores: &[usize]) -> anyhow::Result<()> {
    let mut set = CpuSet::new();
    for core in cores {
        set.set(*core);
    }
    Ok(sched_setaffinity(None, &set)?)
}

/// User and system time of `/proc/TASK`, where the task is a process's ID or `self/task/ID`.
pub fn cpu_seconds(task: impl Display) -> anyhow::Result<f64> {
    Ok(times(task)?.iter().sum())
}

/// The kernel divides CPU time between user and system by sampling, so this is the rougher figure.
pub fn user_seconds(task: impl Display) -> anyhow::Result<f64> {
    Ok(times(task)?[0])
}

fn times(task: impl Display) -> anyhow::Result<Vec<f64>> {
    let stat = std::fs::read_to_string(format!("/proc/{task}/stat"))?;
    let after_name = stat.rsplit(") ").next().unwrap_or_default();
    let ticks_per_second = rustix::param::clock_ticks_per_second() as f64;
    let ticks = after_name.split(' ').skip(11).take(2);
    ticks
        .map(|ticks| Ok(ticks.parse::<f64>()? / ticks_per_second))
        .collect()
}

/// `perf`, while it counts one process's system calls.
pub struct SystemCalls(Child);

impl SystemCalls {
    pub fn start(process: u32) -> Option<Self> {
        let mut perf = Command::new("perf")
            .args([
                "stat",
                "-x,",
                "-e",
                "raw_syscalls:sys_enter",
                "-p",
                &process.to_string(),
                "cat",
            ])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .ok()?;
        // It counts for as long as `cat` runs.
        perf.stdin.as_mut()?.write_all(b"\n").ok()?;
        perf.stdout.as_mut()?.read_exact(&mut [0]).ok()?;
        Some(Self(perf))
    }

    pub fn finish(self) -> Option<f64> {
        let report = self.0.wait_with_output().ok()?.stderr;
        String::from_utf8_lossy(&report)
            .split(',')
            .next()?
            .parse()
            .ok()
    }
}

/// A number from `/proc/TASK/status`.
pub fn status(task: impl Display, key: &str) -> anyhow::Result<f64> {
    let text = std::fs::read_to_string(format!("/proc/{task}/status"))?;
    let line = text
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    Ok(line
        .and_then(|line| line.split_whitespace().next())
        .with_context(|| format!("no {key}"))?
        .parse()?)
}

pub fn describe() -> String {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let cpus = read("/proc/cpuinfo");
    let mut models = cpus
        .lines()
        .filter_map(|line| line.strip_prefix("model name")?.split(": ").nth(1));
    let kernel = read("/proc/sys/kernel/osrelease");
    let release: String = kernel
        .chars()
        .take_while(|it| it.is_ascii_digit() || *it == '.')
        .collect();
    format!(
        "{} cores of {}, Linux {release}",
        models.clone().count(),
        models.next().unwrap_or("an unknown CPU")
    )
}

/// The CPU time of one thread of a process, to the nanosecond.
pub fn thread_seconds(process: u32, name: &str) -> anyhow::Result<f64> {
    for thread in std::fs::read_dir(format!("/proc/{process}/task"))? {
        let path = thread?.path();
        let read = |file| std::fs::read_to_string(path.join(file)).unwrap_or_default();
        if read("comm").trim() == name {
            let nanos = read("schedstat").split(' ').next().map(str::parse::<f64>);
            return Ok(nanos.context("no schedstat")?? / 1e9);
        }
    }
    anyhow::bail!("process {process} has no thread {name}")
}

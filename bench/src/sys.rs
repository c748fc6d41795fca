//! The few system calls that only the benchmark needs.
#![expect(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::time::Duration;

fn checked(result: impl Into<i64>) -> io::Result<i64> {
    Some(result.into())
        .filter(|result| *result >= 0)
        .ok_or_else(io::Error::last_os_error)
}

/// A descriptor that becomes readable once in each `period`.
pub fn ticker(period: Duration) -> io::Result<OwnedFd> {
    let period = libc::timespec {
        tv_sec: period.as_secs() as _,
        tv_nsec: period.subsec_nanos().into(),
    };
    let setting = libc::itimerspec {
        it_interval: period,
        it_value: period,
    };
    // SAFETY: the new descriptor has no other owner, and `setting` outlives the call that reads it.
    unsafe {
        let raw = checked(libc::timerfd_create(
            libc::CLOCK_MONOTONIC,
            libc::TFD_NONBLOCK | libc::TFD_CLOEXEC,
        ))?;
        let timer = OwnedFd::from_raw_fd(raw as _);
        checked(libc::timerfd_settime(
            timer.as_raw_fd(),
            0,
            &raw const setting,
            null_mut(),
        ))
        .map(|_| timer)
    }
}

/// Lets the parent call [`step`] on this process, once it has stopped.
pub fn be_traced() -> io::Result<()> {
    // SAFETY: this request reads and writes no memory.
    checked(unsafe { libc::ptrace(libc::PTRACE_TRACEME, 0, 0usize, 0usize) }).map(drop)
}

/// Lets a stopped child run one instruction.
pub fn step(child: u32) -> io::Result<()> {
    // SAFETY: this request reads and writes no memory of this process.
    checked(unsafe { libc::ptrace(libc::PTRACE_SINGLESTEP, child, 0usize, 0usize) }).map(drop)
}

//! Which process wrote to a Unix stream.
//!
//! `SO_PEERCRED` cannot say: it names the process that called `listen`, which may have handed its
//! socket on and ended long ago.
#![expect(unsafe_code)]

use std::io;
use std::mem::{size_of, zeroed};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use rustix::process::Pid;
use socket2::{SockRef, Socket};

#[repr(C)]
struct Credentials {
    header: libc::cmsghdr,
    sender: libc::ucred,
}

/// Call it before connecting, for [`first_sender`].
pub fn report_sender(socket: &Socket) -> io::Result<()> {
    socket.set_passcred(true)
}

/// Waits for the first byte, and leaves it unread. Gives nothing if its sender is outside this PID
/// namespace.
pub fn first_sender(stream: &UnixStream) -> io::Result<Option<Pid>> {
    let mut byte = 0u8;
    let mut buffer = libc::iovec {
        iov_base: (&raw mut byte).cast(),
        iov_len: 1,
    };
    // SAFETY: both hold only integers and pointers, for which zero is valid.
    let (mut control, mut message): (Credentials, libc::msghdr) = unsafe { zeroed() };
    message.msg_iov = &raw mut buffer;
    message.msg_iovlen = 1;
    message.msg_control = (&raw mut control).cast();
    message.msg_controllen = size_of::<Credentials>() as _;
    // SAFETY: `message` points to `byte` and `control`, with their sizes, and both outlive the call.
    while unsafe { libc::recvmsg(stream.as_raw_fd(), &raw mut message, libc::MSG_PEEK) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    SockRef::from(stream).set_passcred(false)?;
    let is_given = control.header.cmsg_type == libc::SCM_CREDENTIALS;
    Ok(Pid::from_raw(control.sender.pid).filter(|_| is_given))
}

//! The admin and takeover sockets.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use socket2::{Domain, SockAddr, Socket, Type};

use super::BACKLOG;
use crate::error::FixableError;
use crate::settings::Settings;
use crate::sys;

/// The second is for a state directory that cannot be written.
fn takeover_paths(settings: &Settings) -> [PathBuf; 2] {
    let beside_admin = settings.admin.socket.with_added_extension("takeover");
    [settings.state_dir.join("takeover.sock"), beside_admin]
}

pub(super) fn bind_admin(path: &Path) -> anyhow::Result<UnixListener> {
    bind_unix(path).map_err(|error| {
        let cause = format!("cannot listen on {}: {error}", path.display());
        let fix = "set `admin.socket` to a free path in a directory that the proxy can write";
        FixableError::new(cause, fix).into()
    })
}

pub(super) fn bind_takeover(settings: &Settings) -> anyhow::Result<UnixListener> {
    let [usual, other] = takeover_paths(settings);
    bind_unix(&usual).or_else(|error| {
        let first = format!("cannot listen on {}: {error}", usual.display());
        bind_unix(&other)
            .map_err(|error| anyhow::anyhow!("{first}; nor on {}: {error}", other.display()))
    })
}

/// Gives nothing if no proxy is running. The stream is ready for [`sys::first_sender`].
pub fn connect_takeover(settings: &Settings) -> io::Result<Option<UnixStream>> {
    for path in takeover_paths(settings) {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        sys::report_sender(&socket)?;
        match with_short_path(&path, |path| socket.connect(&SockAddr::unix(path)?)) {
            Ok(()) => return Ok(Some(socket.into())),
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused
                ) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}

/// A socket's path may have only about 100 bytes, so a longer one is reached through its
/// directory's descriptor.
fn with_short_path<T>(path: &Path, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) if path.as_os_str().len() > 100 && cfg!(target_os = "linux") => {
            let directory = std::fs::File::open(parent)?;
            open(&PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name))
        }
        _ => open(path),
    }
}

pub fn connect_unix(path: &Path) -> io::Result<UnixStream> {
    with_short_path(path, |path| UnixStream::connect(path))
}

fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    if connect_unix(path).is_ok() {
        return Err(io::Error::other("another process answers there"));
    }
    if std::fs::symlink_metadata(path).is_ok_and(|left_over| left_over.file_type().is_socket()) {
        std::fs::remove_file(path)?;
    }
    std::fs::create_dir_all(path.parent().unwrap_or(Path::new("")))?;
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    with_short_path(path, |path| socket.bind(&SockAddr::unix(path)?))?;
    // Nobody can connect before `listen`, so the socket is never open to others.
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o600))?;
    socket.listen(BACKLOG)?;
    socket.set_nonblocking(true)?;
    Ok(socket.into())
}

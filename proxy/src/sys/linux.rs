//! Batched UDP with per-datagram addresses, and a few socket options.
#![expect(unsafe_code)]

use std::io;
use std::mem::{size_of, zeroed};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::PathBuf;
use std::time::Duration;

use libc::{c_int, cmsghdr, in_pktinfo, in6_pktinfo, iovec, mmsghdr, sockaddr_in, sockaddr_in6};
use socket2::{Domain, SockRef, Socket};

use super::{BATCH, Incoming, LocalAddress, Outgoing, SLOT};

const SOCKET_BUFFER: c_int = 4 << 20;

/// What one message's header points to, beside its bytes.
#[derive(Clone, Copy)]
#[repr(C)]
struct MessageStorage {
    address: Address,
    /// With `control` straight after it, since either or both may be sent.
    segment: SegmentControl,
    control: PacketInfoControl,
    bytes: iovec,
}

#[derive(Clone, Copy)]
#[repr(C)]
union Address {
    v4: sockaddr_in,
    v6: sockaddr_in6,
}

/// The control message that gives the size of a GSO batch's datagrams.
#[derive(Clone, Copy)]
#[repr(C)]
struct SegmentControl {
    header: cmsghdr,
    size: u16,
}

/// One control message, laid out as the kernel does.
#[derive(Clone, Copy)]
#[repr(C)]
struct PacketInfoControl {
    header: cmsghdr,
    info: PacketInfo,
}

#[derive(Clone, Copy)]
#[repr(C)]
union PacketInfo {
    v4: in_pktinfo,
    v6: in6_pktinfo,
}

struct Batch {
    headers: [mmsghdr; BATCH],
    storage: [MessageStorage; BATCH],
}

impl Batch {
    fn new() -> Box<Self> {
        // SAFETY: these are C structures of integers and pointers, for which all zeroes is valid.
        Box::new(unsafe { zeroed() })
    }

    /// Points header `index` at its storage and at `bytes`.
    fn point_header(
        &mut self,
        index: usize,
        bytes: *mut u8,
        length: usize,
        address_length: usize,
        control_length: usize,
    ) {
        let header = &mut self.headers[index].msg_hdr;
        let storage = &mut self.storage[index];
        storage.bytes = iovec {
            iov_base: bytes.cast(),
            iov_len: length,
        };
        header.msg_iov = &raw mut storage.bytes;
        header.msg_iovlen = 1;
        header.msg_name = if address_length == 0 {
            std::ptr::null_mut()
        } else {
            (&raw mut storage.address).cast()
        };
        header.msg_namelen = address_length as _;
        header.msg_control = (&raw mut storage.control).cast();
        header.msg_controllen = control_length as _;
    }

    /// Puts one more control message before the one that header `index` points to.
    fn set_segment_size(&mut self, index: usize, size: usize, control_length: usize) {
        let header = &mut self.headers[index].msg_hdr;
        let storage = &mut self.storage[index];
        let segment = &mut storage.segment;
        segment.header.cmsg_level = libc::SOL_UDP;
        segment.header.cmsg_type = libc::UDP_SEGMENT;
        segment.header.cmsg_len = (size_of::<cmsghdr>() + size_of::<u16>()) as _;
        segment.size = size as u16;
        header.msg_control = (&raw mut storage.segment).cast();
        header.msg_controllen = (control_length + size_of::<SegmentControl>()) as _;
    }
}

pub struct Receiver {
    batch: Box<Batch>,
    buffer: Box<[u8]>,
    received: usize,
}

impl Default for Receiver {
    fn default() -> Self {
        let mut receiver = Self {
            batch: Batch::new(),
            buffer: vec![0; BATCH * SLOT].into(),
            received: BATCH,
        };
        receiver.reset_headers();
        receiver
    }
}

impl Receiver {
    /// The kernel shortens the lengths of the headers that it used.
    fn reset_headers(&mut self) {
        let used = std::mem::take(&mut self.received);
        for (index, slot) in self.buffer.chunks_exact_mut(SLOT).take(used).enumerate() {
            self.batch.point_header(
                index,
                slot.as_mut_ptr(),
                SLOT,
                size_of::<Address>(),
                size_of::<PacketInfoControl>(),
            );
        }
    }

    /// Takes what is there now, up to a batch. It never waits to fill one.
    pub fn receive(&mut self, socket: &UdpSocket) -> io::Result<usize> {
        self.reset_headers();
        let headers = self.batch.headers.as_mut_ptr();
        // SAFETY: each header points into `batch` and `buffer`, with their true lengths. Both are
        // on the heap and owned by `self`, so they have not moved since the headers were set.
        let count = unsafe {
            libc::recvmmsg(
                socket.as_raw_fd(),
                headers,
                BATCH as _,
                libc::MSG_DONTWAIT as _,
                std::ptr::null_mut(),
            )
        };
        self.received = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        Ok(self.received)
    }

    /// A batch that is not full emptied the socket, which saves the call that would find it empty.
    pub fn may_have_more(&self) -> bool {
        self.received == BATCH
    }

    pub fn datagrams(&self) -> impl Iterator<Item = Incoming<'_>> {
        (0..self.received).map(|index| {
            let header = &self.batch.headers[index];
            let storage = &self.batch.storage[index];
            let destination = match header.msg_hdr.msg_controllen {
                0 => None,
                _ => storage.control.destination(),
            };
            Incoming {
                bytes: &self.buffer[index * SLOT..][..header.msg_len as usize],
                is_partial: header.msg_hdr.msg_flags & libc::MSG_TRUNC != 0,
                peer: storage.address.get(),
                destination,
            }
        })
    }
}

pub(super) struct Sender(Box<Batch>);

// SAFETY: its pointers are set before each system call, and mean nothing between calls.
unsafe impl Send for Sender {}

impl Default for Sender {
    fn default() -> Self {
        Self(Batch::new())
    }
}

impl Sender {
    /// Gives how many were sent. An error is the first datagram's.
    pub fn send(
        &mut self,
        socket: &UdpSocket,
        buffer: &[u8],
        datagrams: &[Outgoing],
    ) -> io::Result<usize> {
        let datagrams = &datagrams[..datagrams.len().min(BATCH)];
        for (index, datagram) in datagrams.iter().enumerate() {
            let storage = &mut self.0.storage[index];
            let address_length = datagram.peer.map_or(0, |peer| storage.address.set(peer));
            let control_length = datagram
                .source
                .map_or(0, |source| storage.control.set_source(source));
            let bytes = &buffer[datagram.bytes.clone()];
            self.0.point_header(
                index,
                bytes.as_ptr().cast_mut(),
                bytes.len(),
                address_length,
                control_length,
            );
            if datagram.is_gso_batch() {
                self.0
                    .set_segment_size(index, datagram.size, control_length);
            }
        }
        let headers = self.0.headers.as_mut_ptr();
        // SAFETY: the headers that it is told of were just pointed at memory that outlives the
        // call, and it only reads `buffer`.
        let count = unsafe {
            libc::sendmmsg(
                socket.as_raw_fd(),
                headers,
                datagrams.len() as _,
                libc::MSG_DONTWAIT as _,
            )
        };
        usize::try_from(count).map_err(|_| io::Error::last_os_error())
    }
}

impl Address {
    fn get(&self) -> SocketAddr {
        // SAFETY: both members are plain integers, and every byte was zeroed or written since.
        let v4 = unsafe { self.v4 };
        if c_int::from(v4.sin_family) == libc::AF_INET {
            return (v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into();
        }
        // SAFETY: as above.
        let v6 = unsafe { self.v6 };
        let port = u16::from_be(v6.sin6_port);
        SocketAddrV6::new(v6.sin6_addr.s6_addr.into(), port, 0, v6.sin6_scope_id).into()
    }

    fn set(&mut self, address: SocketAddr) -> usize {
        let port = address.port().to_be();
        match address {
            SocketAddr::V4(v4) => {
                let sin_addr = libc::in_addr {
                    s_addr: v4.ip().to_bits().to_be(),
                };
                self.v4 = sockaddr_in {
                    sin_family: libc::AF_INET as _,
                    sin_port: port,
                    sin_addr,
                    sin_zero: [0; 8],
                };
                size_of::<sockaddr_in>()
            }
            SocketAddr::V6(v6) => {
                let sin6_addr = libc::in6_addr {
                    s6_addr: v6.ip().octets(),
                };
                self.v6 = sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: port,
                    sin6_flowinfo: 0,
                    sin6_addr,
                    sin6_scope_id: v6.scope_id(),
                };
                size_of::<sockaddr_in6>()
            }
        }
    }
}

impl PacketInfoControl {
    fn destination(&self) -> Option<LocalAddress> {
        match (self.header.cmsg_level, self.header.cmsg_type) {
            (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                // SAFETY: it is plain integers, and every byte was zeroed or written since.
                let info = unsafe { self.info.v4 };
                Some(IpAddr::from(info.ipi_addr.s_addr.to_ne_bytes()).into())
            }
            (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                // SAFETY: as above.
                let info = unsafe { self.info.v6 };
                let ip = Ipv6Addr::from(info.ipi6_addr.s6_addr);
                let interface = if ip.is_unicast_link_local() {
                    info.ipi6_ifindex
                } else {
                    0
                };
                Some(LocalAddress {
                    ip: ip.into(),
                    interface,
                })
            }
            _ => None,
        }
    }

    fn set_source(&mut self, source: LocalAddress) -> usize {
        let (level, kind, size) = match source.ip {
            IpAddr::V4(v4) => {
                let s_addr = v4.to_bits().to_be();
                self.info.v4 = in_pktinfo {
                    ipi_ifindex: 0,
                    ipi_spec_dst: libc::in_addr { s_addr },
                    ipi_addr: libc::in_addr { s_addr: 0 },
                };
                (libc::IPPROTO_IP, libc::IP_PKTINFO, size_of::<in_pktinfo>())
            }
            IpAddr::V6(v6) => {
                self.info.v6 = in6_pktinfo {
                    ipi6_addr: libc::in6_addr {
                        s6_addr: v6.octets(),
                    },
                    ipi6_ifindex: source.interface,
                };
                (
                    libc::IPPROTO_IPV6,
                    libc::IPV6_PKTINFO,
                    size_of::<in6_pktinfo>(),
                )
            }
        };
        let length = size_of::<cmsghdr>() + size;
        self.header.cmsg_level = level;
        self.header.cmsg_type = kind;
        self.header.cmsg_len = length as _;
        length
    }
}

fn set_option(socket: &Socket, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    // SAFETY: the pointer and the length describe `value`, which outlives the call.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            level,
            name,
            (&raw const value).cast(),
            size_of::<c_int>() as _,
        )
    };
    if result == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

/// A kernel that does not know of GSO would send each batch as one datagram.
pub(super) fn supports_gso() -> bool {
    let socket = Socket::new(Domain::IPV4, socket2::Type::DGRAM, None);
    socket
        .and_then(|socket| set_option(&socket, libc::SOL_UDP, libc::UDP_SEGMENT, 512))
        .is_ok()
}

/// Makes a wildcard socket say which address each datagram was for, and lets it reply from any
/// local one.
pub fn report_destinations(socket: &Socket, domain: Domain) -> io::Result<()> {
    if domain == Domain::IPV4 {
        return set_option(socket, libc::IPPROTO_IP, libc::IP_PKTINFO, 1);
    }
    // Without this, IPv6 refuses a source that is local only by an AnyIP route.
    socket.set_freebind_v6(true)?;
    set_option(socket, libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1)
}

/// Lets the socket be bound to an address that this host does not have yet.
pub fn allow_absent_address(socket: &Socket, domain: Domain) -> io::Result<()> {
    if domain == Domain::IPV4 {
        socket.set_freebind_v4(true)
    } else {
        socket.set_freebind_v6(true)
    }
}

/// The index of an interface that has this address.
pub fn interface_with(address: Ipv6Addr) -> Option<u32> {
    let table = std::fs::read_to_string("/proc/self/net/if_inet6").ok()?;
    // Each line starts with an address and an index, both in hexadecimal.
    let address = format!("{:032x}", address.to_bits());
    let rest = table.lines().find_map(|line| line.strip_prefix(&address))?;
    u32::from_str_radix(rest.split_whitespace().next()?, 16).ok()
}

/// Best effort: large buffers, and no fragments or path MTU discovery (RFC 9715 §3.1).
pub fn tune_listener(socket: &Socket, domain: Domain) {
    for (forced, capped) in [
        (libc::SO_RCVBUFFORCE, libc::SO_RCVBUF),
        (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF),
    ] {
        if set_option(socket, libc::SOL_SOCKET, forced, SOCKET_BUFFER).is_err() {
            let _ = set_option(socket, libc::SOL_SOCKET, capped, SOCKET_BUFFER);
        }
    }
    let _ = set_option(
        socket,
        libc::IPPROTO_IP,
        libc::IP_MTU_DISCOVER,
        libc::IP_PMTUDISC_INTERFACE,
    );
    if domain == Domain::IPV6 {
        let _ = set_option(
            socket,
            libc::IPPROTO_IPV6,
            libc::IPV6_MTU_DISCOVER,
            libc::IPV6_PMTUDISC_INTERFACE,
        );
    }
}

/// A socket that sends from `port` of any local address of this family, and receives nothing.
pub(super) fn spare_socket(family: IpAddr, port: u16) -> io::Result<UdpSocket> {
    // Neither address is ever a destination (RFC 7600 §4.8, RFC 6666).
    let address = match family {
        IpAddr::V4(_) => SocketAddr::from((Ipv4Addr::new(192, 0, 0, 8), port)),
        IpAddr::V6(_) => SocketAddr::from((Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 0x53), port)),
    };
    let domain = Domain::for_address(address);
    let socket = Socket::new(domain, socket2::Type::DGRAM, None)?;
    socket.set_reuse_port(true)?;
    socket.set_freebind_v4(true)?;
    tune_listener(&socket, domain);
    socket.bind(&address.into())?;
    Ok(socket.into())
}

/// Keeps what a slow client has not taken in the proxy, where it is counted, and not in the kernel.
/// Connections inherit this from their listener.
pub fn limit_unsent(listener: &Socket) {
    let _ = listener.set_tcp_notsent_lowat(16 << 10);
}

/// How many datagrams the kernel dropped because this socket's buffer was full.
pub fn kernel_drops(socket: BorrowedFd<'_>) -> u64 {
    memory_figures(socket)[libc::SK_MEMINFO_DROPS as usize].into()
}

/// The part of this socket's receive buffer that is free, from 0 to 1.
pub fn free_receive_buffer(socket: BorrowedFd<'_>) -> f64 {
    let figures = memory_figures(socket);
    let used = f64::from(figures[libc::SK_MEMINFO_RMEM_ALLOC as usize]);
    let size = f64::from(figures[libc::SK_MEMINFO_RCVBUF as usize].max(1));
    (1.0 - used / size).max(0.0)
}

fn memory_figures(socket: BorrowedFd<'_>) -> [u32; libc::SK_MEMINFO_DROPS as usize + 1] {
    let mut figures = [0u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let mut length = size_of_val(&figures) as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes, which is the size of `figures`.
    unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_MEMINFO,
            figures.as_mut_ptr().cast(),
            &raw mut length,
        )
    };
    figures
}

/// A backend that uses Nagle's algorithm holds its next reply until the last is acknowledged,
/// which can take 40 ms.
pub fn acknowledge_now(socket: BorrowedFd<'_>) {
    let _ = SockRef::from(&socket).set_tcp_quickack(true);
}

/// Before `connect`, this makes the handshake's last packet leave with the first data. That saves
/// a packet, and wakes the server once instead of twice.
pub fn acknowledge_with_data(socket: BorrowedFd<'_>) {
    let _ = SockRef::from(&socket).set_tcp_quickack(false);
}

pub fn nonblocking_socket(domain: Domain, kind: socket2::Type) -> io::Result<Socket> {
    Socket::new(domain, kind.nonblocking(), None)
}

pub fn bind_to_interface(socket: &Socket, name: &str) -> io::Result<()> {
    socket.bind_device(Some(name.as_bytes()))
}

pub fn set_mark(socket: &Socket, mark: u32) -> io::Result<()> {
    socket.set_mark(mark)
}

/// A port that `bind` chooses is kept from all other connections, even those to other servers.
pub fn choose_port_at_connect(socket: &Socket) {
    let _ = set_option(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
}

/// glibc puts off merging small freed blocks. After a large rule set it then goes through millions
/// that have left the CPU's cache, which is a quarter of the apply.
pub fn merge_free_memory_at_once() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and only changes how the allocator keeps free blocks.
    unsafe {
        libc::mallopt(libc::M_MXFAST, 0);
    }
}

/// Returns to the system what reading a large rule set or list left free.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and only gives back memory that the allocator holds unused.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The CPU time that this thread has used. Unlike the wall clock, it stands still while the
/// thread is descheduled.
pub fn thread_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the kernel writes one `timespec`, and `time` is one.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// This very binary, even after an upgrade has replaced its file.
pub fn own_program() -> PathBuf {
    "/proc/self/exe".into()
}

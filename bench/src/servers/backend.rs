//! A backend that costs as little as it can. Its answer is the tenant's address, as it was told it.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use namegate::sys::{self, Datagrams, Receiver};
use namegate_core::wire::proxy::{self, Origin};
use namegate_core::wire::{Deframer, MessageRef, edns, flag, set_u16};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

pub const KEYED_CODE: u16 = 65431;
pub const KEY: &str = "bench-key";

#[derive(Default)]
pub struct Counts {
    pub opened: AtomicU64,
    open: AtomicU64,
    pub most_open: AtomicU64,
}

/// It serves UDP and TCP, with or without a PROXY header, until it is dropped.
pub struct Backend {
    pub address: SocketAddr,
    pub counts: Arc<Counts>,
    /// Its thread, as /proc names it.
    pub task: String,
    _stop: oneshot::Sender<()>,
}

impl Backend {
    pub fn start(port: u16) -> anyhow::Result<Self> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let listener = TcpListener::bind(address)?;
        let socket = socket2::Socket::from(UdpSocket::bind(address)?);
        socket2::SockRef::from(&listener).listen(4096)?;
        sys::tune_listener(&socket, socket2::Domain::IPV4);
        listener.set_nonblocking(true)?;
        socket.set_nonblocking(true)?;
        let counts = Arc::<Counts>::default();
        let (stop, stopped) = oneshot::channel();
        let (started, thread) = std::sync::mpsc::channel();
        let stats = counts.clone();
        std::thread::spawn(move || {
            started.send(rustix::thread::gettid().as_raw_nonzero())?;
            crate::block_on(async {
                tokio::select! {
                    result = accept(listener, stats) => result,
                    result = serve_datagrams(socket.into()) => result,
                    _ = stopped => Ok(()),
                }
            })
        });
        Ok(Self {
            address,
            counts,
            task: format!("self/task/{}", thread.recv()?),
            _stop: stop,
        })
    }
}

/// Appends the answer. A name that starts with `hang.` gets none.
pub fn answer(query: &[u8], told: Ipv4Addr, out: &mut Vec<u8>) -> Option<()> {
    let query = MessageRef::parse(query)
        .ok()
        .filter(|query| !query.name().starts_with(b"\x04hang"))?;
    let keyed =
        edns::find(query.options(), KEYED_CODE).and_then(|data| data.strip_prefix(KEY.as_bytes()));
    let tenant = keyed
        .and_then(|text| str::from_utf8(text).ok()?.parse().ok())
        .unwrap_or(told);
    let header = [
        query.id(),
        query.flags() | flag::QR | flag::RA,
        1,
        1,
        0,
        query.has_opt().into(),
    ];
    out.extend(header.into_iter().flat_map(u16::to_be_bytes));
    out.extend_from_slice(query.question());
    out.extend_from_slice(&[0xc0, 12, 0, 1, 0, 1, 0, 0, 14, 16, 0, 4]);
    out.extend_from_slice(&tenant.octets());
    if query.has_opt() {
        edns::write_opt(out, 1232, 0, 0, |_| ());
    }
    Some(())
}

async fn accept(listener: TcpListener, counts: Arc<Counts>) -> anyhow::Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            continue;
        };
        let counts = counts.clone();
        counts.opened.fetch_add(1, Relaxed);
        counts
            .most_open
            .fetch_max(counts.open.fetch_add(1, Relaxed) + 1, Relaxed);
        tokio::task::spawn_local(async move {
            let _ = serve_stream(stream).await;
            counts.open.fetch_sub(1, Relaxed);
        });
    }
}

async fn serve_stream(mut stream: TcpStream) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let mut read = Vec::with_capacity(1024);
    let mut replies = Vec::new();
    let mut input = Deframer::default();
    let mut told = Ipv4Addr::UNSPECIFIED;
    while read.len() < proxy::header_size(&read).unwrap_or(proxy::FIXED_SIZE)
        && stream.read_buf(&mut read).await? > 0
    {}
    if let Some(size) = proxy::header_size(&read).filter(|size| *size <= read.len()) {
        if let Some(Origin::Client {
            destination: SocketAddr::V4(asked),
            ..
        }) = proxy::parse(&read[..size])
        {
            told = *asked.ip();
        }
        read.drain(..size);
    }
    loop {
        input.feed(&read, |query| {
            let start = replies.len();
            replies.extend_from_slice(&[0, 0]);
            match answer(query, told, &mut replies).map(|()| replies.len() - start - 2) {
                Some(length) => set_u16(&mut replies, start, length as u16),
                None => replies.truncate(start),
            }
            true
        });
        stream.write_all(&replies).await?;
        replies.clear();
        // The buffer grows only for connections that fill it.
        read.reserve(usize::from(read.len() < 64 << 10));
        read.clear();
        if stream.read_buf(&mut read).await? == 0 {
            return Ok(());
        }
    }
}

async fn serve_datagrams(socket: UdpSocket) -> anyhow::Result<()> {
    let socket = sys::register(socket, Interest::READABLE)?;
    let mut receiver = Receiver::default();
    let mut waiting = Datagrams::default();
    let mut reply = Vec::new();
    loop {
        let mut ready = socket.readable().await?;
        if receiver.receive(socket.get_ref()).is_err() || !receiver.may_have_more() {
            ready.clear_ready();
        }
        for query in receiver.datagrams() {
            reply.clear();
            if answer(query.bytes, Ipv4Addr::UNSPECIFIED, &mut reply).is_some() {
                waiting.push(&[&reply], Some(query.peer), None);
            }
        }
        waiting.flush(socket.get_ref(), |_, _| None);
    }
}

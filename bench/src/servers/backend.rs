//! A backend that costs as little as it can. Its answer is the tenant's address, as it was told it.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use namegate::sys::{self, Datagrams, Receiver};
use namegate_core::wire::proxy::{self, Origin};
use namegate_core::wire::{Deframer, MessageRef, edns, flag, set_u16};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

pub const KEYED_CODE: u16 = 65431;
pub const KEY: &str = "bench-key";

#[derive(Default)]
pub struct Counts {
    pub opened: AtomicU64,
    open: AtomicU64,
    pub most_open: AtomicU64,
}

#[derive(Clone, Copy, Default)]
pub struct Faults {
    /// Of each reply over TCP. Later queries do not wait.
    pub delay: Duration,
    /// Of queries over UDP.
    pub loss_percent: u8,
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
    pub fn start(address: SocketAddr, faults: Faults) -> anyhow::Result<Self> {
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
                    result = accept(listener, stats, faults.delay) => result,
                    result = serve_datagrams(socket.into(), faults.loss_percent) => result,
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

/// Appends the answer. A name that starts with `hang.` gets none, and one that starts with `big.`
/// gets 64 KB.
pub fn answer(query: &[u8], told: Ipv4Addr, out: &mut Vec<u8>) -> Option<()> {
    let query = MessageRef::parse(query)
        .ok()
        .filter(|query| !query.name().starts_with(b"\x04hang"))?;
    let keyed =
        edns::find(query.options(), KEYED_CODE).and_then(|data| data.strip_prefix(KEY.as_bytes()));
    let tenant = keyed
        .and_then(|text| str::from_utf8(text).ok()?.parse().ok())
        .unwrap_or(told);
    let is_big = query.name().starts_with(b"\x03big");
    let header = [
        query.id(),
        query.flags() | flag::QR | flag::RA,
        1,
        1,
        is_big.into(),
        query.has_opt().into(),
    ];
    out.extend(header.into_iter().flat_map(u16::to_be_bytes));
    out.extend_from_slice(query.question());
    out.extend_from_slice(&[0xc0, 12, 0, 1, 0, 1, 0, 0, 14, 16, 0, 4]);
    out.extend_from_slice(&tenant.octets());
    if is_big {
        out.extend_from_slice(&[0xc0, 12, 0, 10, 0, 1, 0, 0, 14, 16, 250, 0]);
        out.resize(out.len() + 64_000, 0);
    }
    if query.has_opt() {
        edns::write_opt(out, 1232, 0, 0, |_| ());
    }
    Some(())
}

async fn accept(listener: TcpListener, counts: Arc<Counts>, delay: Duration) -> anyhow::Result<()> {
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
            let _ = serve_stream(stream, delay).await;
            counts.open.fetch_sub(1, Relaxed);
        });
    }
}

/// The destination in the PROXY header that `bytes` starts with, and what follows that header.
fn split_header(bytes: &[u8]) -> (Ipv4Addr, &[u8]) {
    match proxy::parse(bytes).zip(proxy::header_size(bytes)) {
        Some((
            Origin::Client {
                destination: SocketAddr::V4(asked),
                ..
            },
            size,
        )) => (*asked.ip(), &bytes[size..]),
        Some((_, size)) => (Ipv4Addr::UNSPECIFIED, &bytes[size..]),
        None => (Ipv4Addr::UNSPECIFIED, bytes),
    }
}

enum Writer {
    Prompt(OwnedWriteHalf),
    Delayed(mpsc::UnboundedSender<(Instant, Vec<u8>)>),
}

impl Writer {
    fn new(mut stream: OwnedWriteHalf, delay: Duration) -> Self {
        if delay.is_zero() {
            return Self::Prompt(stream);
        }
        let (sender, mut queue) = mpsc::unbounded_channel::<(Instant, Vec<u8>)>();
        tokio::task::spawn_local(async move {
            while let Some((asked_at, replies)) = queue.recv().await {
                sleep_until(asked_at + delay).await;
                stream.write_all(&replies).await?;
            }
            std::io::Result::Ok(())
        });
        Self::Delayed(sender)
    }

    /// Leaves `replies` empty.
    async fn write(&mut self, replies: &mut Vec<u8>) -> std::io::Result<()> {
        match self {
            Self::Prompt(stream) => stream.write_all(replies).await?,
            Self::Delayed(queue) => queue
                .send((Instant::now(), std::mem::take(replies)))
                .map_err(std::io::Error::other)?,
        }
        replies.clear();
        Ok(())
    }
}

async fn serve_stream(stream: TcpStream, delay: Duration) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let (mut stream, writer) = stream.into_split();
    let mut writer = Writer::new(writer, delay);
    let mut read = Vec::with_capacity(1024);
    let mut replies = Vec::new();
    let mut input = Deframer::default();

    while read.len() < proxy::header_size(&read).unwrap_or(proxy::FIXED_SIZE)
        && stream.read_buf(&mut read).await? > 0
    {}
    let (told, rest) = split_header(&read);
    read = rest.into();
    read.reserve(1024);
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
        writer.write(&mut replies).await?;
        // The buffer grows only for connections that fill it.
        read.reserve(usize::from(read.len() < 64 << 10));
        read.clear();
        if stream.read_buf(&mut read).await? == 0 {
            return Ok(());
        }
    }
}

async fn serve_datagrams(socket: UdpSocket, loss_percent: u8) -> anyhow::Result<()> {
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
            let (told, message) = split_header(query.bytes);
            if fastrand::u8(..100) >= loss_percent && answer(message, told, &mut reply).is_some() {
                waiting.push(&[&reply], Some(query.peer), None);
            }
        }
        waiting.flush(socket.get_ref(), |_, _| None);
    }
}

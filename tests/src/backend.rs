//! A mock backend on TCP and UDP. Its TXT answers say what it was told, and a name's first label can make it misbehave.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use namegate_core::name;
use namegate_core::wire::proxy::{self, Origin};
use namegate_core::wire::{MessageRef, edns, flag, rtype, set_u16, write_frame};
use parking_lot::Mutex;

use crate::{NXDOMAIN, SERVFAIL, free_port, pause};

/// The option that tests give to `identity = "edns"`.
const KEYED_CODE: u16 = 65431;

/// A query as the backend got it.
#[derive(Clone, Debug)]
pub struct Seen {
    pub bytes: Vec<u8>,
    pub name: String,
    /// Empty if the connection began without one.
    pub header: Vec<u8>,
    /// The proxy's end, which tells connections apart.
    pub peer: SocketAddr,
    pub is_udp: bool,
    backend: &'static str,
}

pub enum Act {
    Reply(Vec<u8>),
    /// Several replies, after this many milliseconds. Later queries do not wait.
    Later(u64, Vec<Vec<u8>>),
    Ignore,
    Close,
}

impl Seen {
    pub fn view(&self) -> MessageRef<'_> {
        MessageRef::parse(&self.bytes).expect("the proxy relays only sound queries")
    }

    pub fn option(&self, code: u16) -> Option<&[u8]> {
        edns::find(self.view().options(), code)
    }

    pub fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        if let Origin::Client {
            source,
            destination,
        } = proxy::parse(&self.header)?
        {
            Some((source, destination))
        } else {
            None
        }
    }

    /// A reply with these answer and authority records, and with `options` if the query had an OPT.
    pub fn reply(&self, code: u16, records: [&[Vec<u8>]; 2], options: &[u8]) -> Vec<u8> {
        let query = self.view();
        let flags = flag::QR | flag::RA | query.flags() | code & flag::RCODE;
        let header = [
            query.id(),
            flags,
            1,
            records[0].len() as u16,
            records[1].len() as u16,
            query.has_opt().into(),
        ];
        let mut reply: Vec<u8> = header.into_iter().flat_map(u16::to_be_bytes).collect();
        reply.extend([query.question(), &records[0].concat(), &records[1].concat()].concat());
        if query.has_opt() {
            edns::write_opt(&mut reply, 4096, code, query.edns_flags(), |out| {
                out.extend(options)
            });
        }
        reply
    }

    pub fn code(&self, code: u16) -> Act {
        Act::Reply(self.reply(code, [&[], &[]], &[]))
    }

    /// A record of the name that was asked.
    pub fn record(rtype: u16, ttl: u32, data: &[u8]) -> Vec<u8> {
        [
            &[0xc0, 12][..],
            &rtype.to_be_bytes(),
            &[0, 1],
            &ttl.to_be_bytes(),
            &(data.len() as u16).to_be_bytes(),
            data,
        ]
        .concat()
    }

    pub fn soa(ttl: u32, minimum: u32) -> Vec<u8> {
        Self::record(
            rtype::SOA,
            ttl,
            &[&[0; 18][..], &minimum.to_be_bytes()].concat(),
        )
    }

    /// `BACKEND SOURCE TENANT`, with `-` for what it was not told.
    fn told(&self, ttl: u32) -> Vec<u8> {
        let keyed = self.option(KEYED_CODE).map_or("-".into(), |data| {
            String::from_utf8_lossy(data).into_owned()
        });
        let told = self
            .addresses()
            .map_or(format!("- {keyed}"), |(source, asked)| {
                format!("{} {}", source.ip(), asked.ip())
            });
        let text = format!("{} {told}", self.backend);
        Self::record(
            rtype::TXT,
            ttl,
            &[&[text.len() as u8], text.as_bytes()].concat(),
        )
    }

    /// The usual answer. It echoes the query's options, so that tests see which of them the proxy removes.
    pub fn answer(&self) -> Vec<u8> {
        self.reply(0, [&[self.told(300)], &[]], self.view().options())
    }

    /// What the name's first label asks for: `slow-MS`, `ttl-SECONDS`, `big-RECORDS`, `nx`, `fail`, `silent` or `close`.
    pub fn as_named(&self) -> Act {
        let label = self.name.split('.').next().unwrap();
        let (word, number) = label.split_once('-').map_or((label, 0), |(word, number)| {
            (word, number.parse().unwrap_or(0))
        });
        match word {
            "slow" => Act::Later(number.into(), vec![self.answer()]),
            "ttl" => Act::Reply(self.reply(0, [&[self.told(number)], &[]], &[])),
            "big" => {
                let filler = Self::record(rtype::TXT, 300, &[87; 88]);
                let records = [vec![self.told(300)], vec![filler; number as usize]].concat();
                let mut reply = self.reply(0, [&records, &[]], self.view().options());
                if self.is_udp && reply.len() > 1232 {
                    reply.truncate(600);
                    set_u16(&mut reply, 2, flag::QR | flag::TC);
                }
                Act::Reply(reply)
            }
            "nx" => Act::Reply(self.reply(NXDOMAIN, [&[], &[Self::soa(300, 60)]], &[])),
            "fail" => self.code(SERVFAIL),
            "silent" => Act::Ignore,
            "close" => Act::Close,
            _ => Act::Reply(self.answer()),
        }
    }
}

type Behaviour = Arc<dyn Fn(&Seen) -> Act + Send + Sync>;

struct State {
    name: &'static str,
    behaviour: Mutex<Behaviour>,
    seen: Mutex<Vec<Seen>>,
    streams: Mutex<Vec<Arc<TcpStream>>>,
    is_stopped: AtomicBool,
    listeners: AtomicUsize,
}

pub struct Backend {
    pub address: SocketAddr,
    state: Arc<State>,
}

impl Backend {
    pub fn start(name: &'static str) -> Self {
        Self::start_at(name, ([127, 0, 0, 1], free_port()).into())
    }

    pub fn start_at(name: &'static str, address: SocketAddr) -> Self {
        let (seen, streams, is_stopped) = Default::default();
        let behaviour: Mutex<Behaviour> = Mutex::new(Arc::new(Seen::as_named));
        let state = Arc::new(State {
            name,
            behaviour,
            seen,
            streams,
            is_stopped,
            listeners: 2.into(),
        });
        let (listener, socket) = (
            TcpListener::bind(address).unwrap(),
            UdpSocket::bind(address).unwrap(),
        );
        socket2::SockRef::from(&listener).listen(4096).unwrap();
        socket2::SockRef::from(&socket)
            .set_recv_buffer_size(4 << 20)
            .unwrap();
        let (for_tcp, for_udp) = (state.clone(), state.clone());
        thread::spawn(move || for_tcp.accept(listener));
        thread::spawn(move || for_udp.serve_datagrams(socket));
        Self { address, state }
    }

    pub fn behave(&self, behaviour: impl Fn(&Seen) -> Act + Send + Sync + 'static) {
        *self.state.behaviour.lock() = Arc::new(behaviour);
    }

    /// The last ten thousand or so queries whose names end like this.
    pub fn seen(&self, ending: &str) -> Vec<Seen> {
        self.state
            .seen
            .lock()
            .iter()
            .filter(|seen| seen.name.ends_with(ending))
            .cloned()
            .collect()
    }

    #[track_caller]
    pub fn last(&self, ending: &str) -> Seen {
        self.seen(ending).pop().expect("the backend saw it")
    }

    /// How many different connections carried those queries.
    pub fn connections_for(&self, ending: &str) -> usize {
        self.seen(ending)
            .iter()
            .map(|seen| seen.peer)
            .collect::<std::collections::HashSet<_>>()
            .len()
    }

    pub fn open_connections(&self) -> usize {
        self.state.streams.lock().len()
    }

    pub fn close_connections(&self) {
        self.state
            .streams
            .lock()
            .iter()
            .for_each(|stream| _ = stream.shutdown(Shutdown::Both));
    }

    /// As a killed process does, it closes its ports and its connections.
    pub fn stop(&self) {
        if !self.state.is_stopped.swap(true, SeqCst) {
            let _ = TcpStream::connect(self.address);
            let _ = UdpSocket::bind((self.address.ip(), 0))
                .unwrap()
                .send_to(&[], self.address);
            while self.state.listeners.load(SeqCst) > 0 {
                pause(1);
            }
            self.close_connections();
        }
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.stop();
    }
}

impl State {
    /// Gives false if the connection is to close.
    fn react(
        &self,
        bytes: Vec<u8>,
        header: &[u8],
        peer: SocketAddr,
        is_udp: bool,
        send: impl Fn(&[u8]) + Send + 'static,
    ) -> bool {
        let mut seen = Seen {
            bytes,
            name: String::new(),
            header: header.into(),
            peer,
            is_udp,
            backend: self.name,
        };
        seen.name = name::to_text(seen.view().name());
        let mut log = self.seen.lock();
        if log.len() == 20_000 {
            log.drain(..10_000);
        }
        log.push(seen.clone());
        drop(log);
        let behaviour = self.behaviour.lock().clone();
        match behaviour(&seen) {
            Act::Reply(reply) => send(&reply),
            Act::Later(millis, replies) => drop(thread::spawn(move || {
                thread::sleep(Duration::from_millis(millis));
                replies.iter().for_each(|reply| send(reply));
            })),
            Act::Ignore => {}
            Act::Close => return false,
        }
        true
    }

    fn serve_datagrams(&self, socket: UdpSocket) {
        let (socket, mut buffer) = (Arc::new(socket), [0; 8192]);
        while let Some((length, peer)) = socket
            .recv_from(&mut buffer)
            .ok()
            .filter(|_| !self.is_stopped.load(SeqCst))
        {
            let socket = socket.clone();
            self.react(buffer[..length].into(), &[], peer, true, move |reply| {
                _ = socket.send_to(reply, peer)
            });
        }
        drop(socket);
        self.listeners.fetch_sub(1, SeqCst);
    }

    fn accept(self: Arc<Self>, listener: TcpListener) {
        while let Some((stream, peer)) = listener
            .accept()
            .ok()
            .filter(|_| !self.is_stopped.load(SeqCst))
        {
            let (state, stream) = (self.clone(), Arc::new(stream));
            self.streams.lock().push(stream.clone());
            thread::spawn(move || {
                let _ = state.serve_stream(&stream, peer);
                let _ = stream.shutdown(Shutdown::Both);
                state
                    .streams
                    .lock()
                    .retain(|other| !Arc::ptr_eq(other, &stream));
            });
        }
        drop(listener);
        self.listeners.fetch_sub(1, SeqCst);
    }

    fn serve_stream(&self, stream: &Arc<TcpStream>, peer: SocketAddr) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut reader = io::BufReader::new(&**stream);
        let mut take = |count: usize| {
            let mut bytes = vec![0; count];
            reader.read_exact(&mut bytes).map(|()| bytes)
        };
        let (mut header, mut length) = (Vec::new(), take(2)?);
        if length == b"\r\n" {
            header = [length, take(proxy::FIXED_SIZE - 2)?].concat();
            header.extend(take(
                proxy::header_size(&header).unwrap() - proxy::FIXED_SIZE,
            )?);
            length = take(2)?;
        }
        loop {
            let stream = stream.clone();
            let send = move |reply: &[u8]| {
                let mut frame = Vec::new();
                write_frame(&mut frame, reply);
                let _ = (&*stream).write_all(&frame);
            };
            if !self.react(
                take(namegate_core::wire::get_u16(&length, 0).into())?,
                &header,
                peer,
                false,
                send,
            ) {
                return Ok(());
            }
            length = take(2)?;
        }
    }
}

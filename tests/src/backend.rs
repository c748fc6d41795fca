//! A mock backend on TCP and UDP. Its TXT answers say what it was told, and a name's first label
//! can make it misbehave.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use namegate_core::name;
use namegate_core::wire::{proxy, write_frame};
use parking_lot::Mutex;

use crate::{Act, Seen, eventually, free_port, pause};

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
        let state = Arc::new(State {
            name,
            behaviour: Mutex::new(Arc::new(Seen::as_named)),
            seen: Mutex::default(),
            streams: Mutex::default(),
            is_stopped: false.into(),
            listeners: 2.into(),
        });
        let listener = bind_when_free(|| TcpListener::bind(address));
        let socket = bind_when_free(|| UdpSocket::bind(address));
        socket2::SockRef::from(&listener).listen(4096).unwrap();
        socket2::SockRef::from(&socket)
            .set_recv_buffer_size(4 << 20)
            .unwrap();
        let for_tcp = state.clone();
        let for_udp = state.clone();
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
        for stream in self.state.streams.lock().iter() {
            let _ = stream.shutdown(Shutdown::Both);
        }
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
            Act::Later(millis, replies) => {
                thread::spawn(move || {
                    thread::sleep(Duration::from_millis(millis));
                    for reply in &replies {
                        send(reply);
                    }
                });
            }
            Act::Ignore => {}
            Act::Close => return false,
        }
        true
    }

    fn serve_datagrams(&self, socket: UdpSocket) {
        let socket = Arc::new(socket);
        let mut buffer = [0; 8192];
        while let Ok((length, peer)) = socket.recv_from(&mut buffer)
            && !self.is_stopped.load(SeqCst)
        {
            let socket = socket.clone();
            let datagram = &buffer[..length];
            let (header, query) = datagram.split_at(proxy::header_size(datagram).unwrap_or(0));
            self.react(query.into(), header, peer, true, move |reply| {
                let _ = socket.send_to(reply, peer);
            });
        }
        drop(socket);
        self.listeners.fetch_sub(1, SeqCst);
    }

    fn accept(self: Arc<Self>, listener: TcpListener) {
        while let Ok((stream, peer)) = listener.accept()
            && !self.is_stopped.load(SeqCst)
        {
            let state = self.clone();
            let stream = Arc::new(stream);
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
        let mut header = Vec::new();
        let mut length = take(2)?;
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

/// A child that another test has forked keeps a closed socket's port until it execs.
fn bind_when_free<T>(bind: impl Fn() -> io::Result<T>) -> T {
    let mut socket = None;
    eventually("the port is free", || {
        socket = bind().ok();
        socket.is_some()
    });
    socket.unwrap()
}

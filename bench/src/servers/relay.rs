//! The ceilings for UDP in and PROXY out: batched system calls, and no checks.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;

use namegate::sys::{self, Datagrams, Receiver};
use namegate_core::wire::{Deframer, get_u16, proxy, set_u16, write_frame};
use rustix::event::epoll::{self, EventData, EventFlags};

const CLIENTS: u64 = u64::MAX;

struct Connection {
    stream: TcpStream,
    tenant: IpAddr,
    output: Vec<u8>,
    input: Deframer,
}

/// A socket, and a poller that knows it as [`CLIENTS`].
fn listen(port: u16) -> anyhow::Result<(UdpSocket, OwnedFd)> {
    let socket = socket2::Socket::from(UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))?);
    sys::tune_listener(&socket, socket2::Domain::IPV4);
    sys::report_destinations(&socket, socket2::Domain::IPV4)?;
    let socket = UdpSocket::from(socket);
    let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    epoll::add(
        &poller,
        &socket,
        EventData::new_u64(CLIENTS),
        EventFlags::IN,
    )?;

    Ok((socket, poller))
}

fn wait(poller: &OwnedFd, events: &mut Vec<epoll::Event>) -> rustix::io::Result<usize> {
    events.clear();
    rustix::io::retry_on_intr(|| epoll::wait(poller, rustix::buffer::spare_capacity(events), None))
}

/// One socket for all tenants, with IDs that count up.
pub fn serve_over_udp(port: u16, backend: SocketAddr) -> anyhow::Result<()> {
    let (socket, poller) = listen(port)?;
    let upstream = socket2::Socket::from(UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?);
    sys::tune_listener(&upstream, socket2::Domain::IPV4);
    let upstream = UdpSocket::from(upstream);
    upstream.connect(backend)?;
    epoll::add(&poller, &upstream, EventData::new_u64(0), EventFlags::IN)?;
    let mut clients = vec![(backend, None, 0u16); 1 << 16];
    let mut next_id = 0u16;
    let mut receiver = Receiver::default();
    let mut outgoing = Datagrams::default();
    let mut header = Vec::new();
    let mut events = Vec::with_capacity(2);
    loop {
        wait(&poller, &mut events)?;
        for is_query in events.iter().map(|event| event.data.u64() == CLIENTS) {
            let (from, to) = if is_query {
                (&socket, &upstream)
            } else {
                (&upstream, &socket)
            };
            receiver.receive(from)?;
            for datagram in receiver.datagrams() {
                let (id, rest) = (get_u16(datagram.bytes, 0), &datagram.bytes[2..]);
                if let Some(asked) = datagram.destination {
                    header.clear();
                    proxy::write_datagram_header(
                        datagram.peer,
                        (asked.ip, port).into(),
                        &mut header,
                    );
                    outgoing.push(&[&header, &next_id.to_be_bytes(), rest], None, None);
                    clients[usize::from(next_id)] = (datagram.peer, Some(asked), id);
                    next_id = next_id.wrapping_add(1);
                } else {
                    let (peer, asked, id) = clients[usize::from(id)];
                    outgoing.push(&[&id.to_be_bytes(), rest], Some(peer), asked);
                }
            }
            outgoing.flush(to, |_, _| None);
        }
    }
}

/// A connection for each address.
pub fn serve(port: u16, backend: SocketAddr, mut replies: Datagrams) -> anyhow::Result<()> {
    let (socket, poller) = listen(port)?;
    let mut connections = Vec::<Connection>::new();
    let mut connection_of = HashMap::new();
    let mut touched = Vec::new();
    let mut clients = vec![(backend, 0); 1 << 16];
    let mut next_id = 0u16;
    let mut receiver = Receiver::default();
    let mut events = Vec::with_capacity(1024);
    let mut buffer = vec![0; 64 << 10];
    loop {
        wait(&poller, &mut events)?;
        for source in events.iter().map(|event| event.data.u64()) {
            if source != CLIENTS {
                let connection = &mut connections[source as usize];
                let length = connection.stream.read(&mut buffer)?;
                anyhow::ensure!(length > 0, "the backend closed a connection");
                connection.input.feed(&buffer[..length], |reply| {
                    let (peer, id): (_, u16) = clients[usize::from(get_u16(reply, 0))];
                    replies.push(
                        &[&id.to_be_bytes(), &reply[2..]],
                        Some(peer),
                        Some(connection.tenant.into()),
                    );
                    true
                });
                continue;
            }
            while receiver.receive(&socket).is_ok() {
                for (query, tenant) in receiver
                    .datagrams()
                    .filter_map(|it| it.destination.map(|to| (it, to.ip)))
                {
                    let index = *connection_of.entry(tenant).or_insert(connections.len());
                    if index == connections.len() {
                        let mut stream = TcpStream::connect(backend)?;
                        stream.set_nodelay(true)?;
                        stream
                            .write_all(&proxy::header((tenant, 53).into(), (tenant, 53).into()))?;
                        epoll::add(
                            &poller,
                            &stream,
                            EventData::new_u64(index as u64),
                            EventFlags::IN,
                        )?;
                        connections.push(Connection {
                            stream,
                            tenant,
                            output: Vec::new(),
                            input: Deframer::default(),
                        });
                    }
                    let output = &mut connections[index].output;
                    let start = output.len();
                    if start == 0 {
                        touched.push(index);
                    }
                    write_frame(output, query.bytes);
                    set_u16(output, start + 2, next_id);
                    clients[usize::from(next_id)] = (query.peer, get_u16(query.bytes, 0));
                    next_id = next_id.wrapping_add(1);
                }
                if !receiver.may_have_more() {
                    break;
                }
            }
            for index in touched.drain(..) {
                let Connection { stream, output, .. } = &mut connections[index];
                stream.write_all(output)?;
                output.clear();
            }
        }
        replies.flush(&socket, |_, _| None);
    }
}

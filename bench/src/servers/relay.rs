//! The ceiling for UDP in and PROXY TCP out: batched system calls, a connection for each address, and no checks.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, UdpSocket};

use namegate::sys::{self, Datagrams, Receiver};
use namegate_core::wire::{Deframer, get_u16, proxy, set_u16, write_frame};
use rustix::event::epoll::{self, EventData, EventFlags};

const CLIENTS: u64 = u64::MAX;

struct Link {
    stream: TcpStream,
    tenant: IpAddr,
    output: Vec<u8>,
    input: Deframer,
}

pub fn serve(port: u16, backend: SocketAddr, makes_trains: bool) -> anyhow::Result<()> {
    let socket = socket2::Socket::from(UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))?);
    sys::tune_listener(&socket, socket2::Domain::IPV4);
    sys::report_destinations(&socket, socket2::Domain::IPV4)?;
    let (socket, poller) = (
        UdpSocket::from(socket),
        epoll::create(epoll::CreateFlags::CLOEXEC)?,
    );
    epoll::add(
        &poller,
        &socket,
        EventData::new_u64(CLIENTS),
        EventFlags::IN,
    )?;

    let (mut links, mut link_of, mut touched) = (Vec::<Link>::new(), HashMap::new(), Vec::new());
    let (mut askers, mut next_id) = (vec![(backend, 0); 1 << 16], 0u16);
    let (mut receiver, mut events) = (Receiver::default(), Vec::with_capacity(1024));
    let mut replies = if makes_trains {
        Datagrams::with_gso()
    } else {
        Datagrams::default()
    };
    let mut buffer = vec![0; 64 << 10];
    loop {
        events.clear();
        rustix::io::retry_on_intr(|| {
            epoll::wait(&poller, rustix::buffer::spare_capacity(&mut events), None)
        })?;
        for source in events.iter().map(|event| event.data.u64()) {
            if source != CLIENTS {
                let link = &mut links[source as usize];
                let length = link.stream.read(&mut buffer)?;
                anyhow::ensure!(length > 0, "the backend closed a connection");
                link.input.feed(&buffer[..length], |reply| {
                    let (peer, id): (_, u16) = askers[usize::from(get_u16(reply, 0))];
                    replies.push(
                        &[&id.to_be_bytes(), &reply[2..]],
                        Some(peer),
                        Some(link.tenant),
                    );
                    true
                });
                continue;
            }
            while receiver.receive(&socket).is_ok() {
                for (query, tenant) in receiver
                    .datagrams()
                    .filter_map(|it| it.destination.map(|to| (it, to)))
                {
                    let index = *link_of.entry(tenant).or_insert(links.len());
                    if index == links.len() {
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
                        links.push(Link {
                            stream,
                            tenant,
                            output: Vec::new(),
                            input: Deframer::default(),
                        });
                    }
                    let output = &mut links[index].output;
                    let start = output.len();
                    touched.extend((start == 0).then_some(index));
                    write_frame(output, query.bytes);
                    set_u16(output, start + 2, next_id);
                    askers[usize::from(next_id)] = (query.peer, get_u16(query.bytes, 0));
                    next_id = next_id.wrapping_add(1);
                }
                if !receiver.may_have_more() {
                    break;
                }
            }
            for index in touched.drain(..) {
                let Link { stream, output, .. } = &mut links[index];
                stream.write_all(output).map(|()| output.clear())?;
            }
        }
        replies.flush(&socket, |_, _| None);
    }
}

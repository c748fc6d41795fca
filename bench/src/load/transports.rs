//! Moves a client's queries and replies over each transport.

use std::net::{SocketAddr, UdpSocket};
use std::rc::Rc;
use std::time::{Duration, Instant};

use namegate::client::{Connection, Stream, unbound_address};
use namegate::sys::{self, Datagrams, Receiver};
use namegate_core::client::Transport;
use namegate_core::wire::Deframer;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::task::spawn_local;

use super::client::Client;

/// Connects, and leaves a task to serve the client.
pub(super) async fn open(client: Rc<Client>) -> anyhow::Result<()> {
    let plan = client.plan();
    let target = client.target();
    match plan.transport {
        _ if plan.is_fresh => {
            spawn_local(one_by_one(client, None));
        }
        Transport::Udp => {
            let local = target
                .source
                .map_or(unbound_address(target.address), |source| {
                    SocketAddr::new(source, 0)
                });
            let socket = socket2::Socket::from(UdpSocket::bind(local)?);
            sys::tune_listener(&socket, socket2::Domain::for_address(local));
            socket.set_nonblocking(true)?;

            spawn_local(datagrams(
                client,
                sys::register(socket.into(), Interest::READABLE)?,
            ));
        }
        Transport::Tcp | Transport::Dot => {
            let mut stream = target.stream().await?;
            spawn_local(async move {
                loop {
                    let _ = pipeline(&client, stream).await;
                    stream = reconnect(|| target.stream()).await;
                }
            });
        }
        Transport::Doq | Transport::Doh => {
            spawn_local(one_by_one(client, Some(target.connect().await?)));
        }
    }
    Ok(())
}

async fn reconnect<T, F: Future<Output = anyhow::Result<T>>>(connect: impl Fn() -> F) -> T {
    loop {
        match connect().await {
            Ok(connection) => return connection,
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

async fn datagrams(client: Rc<Client>, socket: AsyncFd<UdpSocket>) {
    thread_local!(static RECEIVER: std::cell::RefCell<Receiver> = Default::default());
    let mut waiting = Datagrams::with_gso();
    loop {
        let ready = tokio::select! {
            biased;
            ready = socket.readable() => ready.ok(),
            () = client.has_due.notified() => None,
        };
        if let Some(mut ready) = ready {
            RECEIVER.with_borrow_mut(|receiver| {
                if receiver.receive(socket.get_ref()).is_err() || !receiver.may_have_more() {
                    ready.clear_ready();
                }
                let now = Instant::now();
                for reply in receiver.datagrams() {
                    client.on_reply(reply.bytes, Some(reply.peer), now);
                }
            });
        }
        client.issue(|id, query, server| {
            waiting.push(&[&id.to_be_bytes(), &query[2..]], Some(server), None)
        });
        // What the kernel refuses is counted as lost when its time is up.
        waiting.flush(socket.get_ref(), |_, _| None);
    }
}

async fn pipeline(client: &Client, stream: Box<dyn Stream>) -> std::io::Result<()> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let reading = async {
        let mut buffer = vec![0; 64 << 10];
        let mut input = Deframer::default();
        while let length @ 1.. = reader.read(&mut buffer).await? {
            let now = Instant::now();
            input.feed(&buffer[..length], |reply| {
                client.on_reply(reply, None, now);
                true
            });
        }
        Ok(())
    };
    let writing = async {
        let mut frames = Vec::new();
        loop {
            client.issue(|id, query, _| {
                frames.extend_from_slice(&(query.len() as u16).to_be_bytes());
                frames.extend_from_slice(&id.to_be_bytes());
                frames.extend_from_slice(&query[2..]);
            });
            writer.write_all(&frames).await?;
            writer.flush().await?;
            frames.clear();
            client.has_due.notified().await;
        }
    };
    tokio::select! { biased; result = reading => result, result = writing => result }
}

/// A task for each query, on the shared connection or else on one of its own.
async fn one_by_one(client: Rc<Client>, mut shared: Option<Connection>) {
    let target = client.target();
    // An endpoint is dear to make, so new QUIC connections share their client's. None resumes a
    // session.
    let endpoint = (target.transport == Transport::Doq && shared.is_none())
        .then(|| quinn::Endpoint::client(unbound_address(target.address)).ok())
        .flatten();
    loop {
        client.has_due.notified().await;
        let is_closed = match &shared {
            Some(Connection::Quic(connection)) => connection.close_reason().is_some(),
            Some(Connection::Http(sender, _)) => sender.is_closed(),
            _ => false,
        };
        if is_closed {
            shared = Some(reconnect(|| target.connect()).await);
        }
        client.issue(|id, query, address| {
            let handle = shared.as_ref().and_then(Connection::share);
            let client = client.clone();
            let query = query.to_vec();
            let endpoint = endpoint.clone();
            spawn_local(async move {
                let exchange = async {
                    let target = namegate::client::Target {
                        address,
                        ..client.target()
                    };
                    let mut connection = match (handle, endpoint) {
                        (Some(handle), _) => handle,
                        (None, Some(endpoint)) => {
                            Connection::Quic(Box::pin(target.quic(&endpoint)).await?)
                        }
                        (None, None) => Box::pin(target.connect()).await?,
                    };
                    connection.ask(&query).await
                };
                if let Ok(Ok(mut reply)) =
                    tokio::time::timeout(client.plan().timeout, exchange).await
                {
                    // These queries all have ID 0. A reply with another is cut short, and so counts
                    // as wrong.
                    if reply.starts_with(&[0, 0]) {
                        reply[..2].copy_from_slice(&id.to_be_bytes())
                    } else {
                        reply.clear()
                    }
                    client.on_reply(&reply, None, Instant::now());
                }
            });
        });
    }
}

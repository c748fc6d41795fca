//! Clients that the load generator is too well-behaved to be.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use namegate::client::{Connection, Target, unbound_address};
use namegate::sys::Datagrams;
use namegate_core::client::Transport;
use namegate_core::wire::write_frame;
use tokio::io::AsyncWriteExt;
use tokio::runtime::Runtime;

use crate::harness::queries;

const QUERIES_PER_CONNECTION: usize = 256;

fn frames(label: &str) -> Vec<u8> {
    let mut frames = Vec::new();
    for query in &queries(label)[..QUERIES_PER_CONNECTION] {
        write_frame(&mut frames, query);
    }
    frames
}

/// Opens a connection each `pace`. Each has a runtime of its own, which stops before the replies
/// come, and keeps the connection open until it is dropped.
pub fn ask_and_never_read(
    transport: Transport,
    address: SocketAddr,
    connections: usize,
    pace: Duration,
) -> anyhow::Result<Vec<Runtime>> {
    let mut runtimes = Vec::new();
    for _ in 0..connections {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(async {
            let connection = Target::new(transport, address).connect().await?;
            for query in queries("big").into_iter().take(QUERIES_PER_CONNECTION) {
                if let Some(mut handle) = connection.share() {
                    tokio::spawn(async move { handle.ask(&query).await });
                }
            }
            if let Connection::Stream(mut stream) = connection {
                stream.write_all(&frames("big")).await?;
                tokio::spawn(async move {
                    let _open = stream;
                    std::future::pending::<()>().await;
                });
            }
            tokio::time::sleep(Duration::from_millis(15)).await;
            anyhow::Ok(())
        })?;
        runtimes.push(runtime);
        std::thread::sleep(pace);
    }
    Ok(runtimes)
}

/// Keeps every connection's buffer full of queries, and discards the replies.
pub fn pipeline(address: SocketAddr, connections: usize, duration: Duration) -> anyhow::Result<()> {
    let started = Instant::now();
    let frames = frames("www");
    let mut streams = Vec::new();
    for _ in 0..connections {
        let stream = TcpStream::connect(address)?;
        stream.set_nonblocking(true)?;
        socket2::SockRef::from(&stream).set_send_buffer_size(frames.len())?;
        streams.push((stream, 0));
    }
    let mut replies = vec![0; 64 << 10];
    while started.elapsed() < duration {
        for (stream, position) in &mut streams {
            *position =
                (*position + stream.write(&frames[*position..]).unwrap_or(0)) % frames.len();
            let _ = stream.read(&mut replies);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

/// Sends in GSO batches, which cost the sender far less than they cost the proxy.
pub fn flood(address: SocketAddr, rate: f64, duration: Duration) -> anyhow::Result<()> {
    let sockets = (0..16)
        .map(|_| UdpSocket::bind(unbound_address(address)))
        .collect::<Result<Vec<_>, _>>()?;
    let query = queries("www").remove(0);
    let mut batch = Datagrams::with_gso();
    let started = Instant::now();
    let mut sent = 0.0;
    for socket in sockets
        .iter()
        .cycle()
        .take_while(|_| started.elapsed() < duration)
    {
        for _ in 0..48 {
            batch.push(&[&query], Some(address), None);
            sent += 1.0;
        }
        batch.flush(socket, |_, _| None);
        std::thread::sleep(Duration::from_secs_f64(sent / rate).saturating_sub(started.elapsed()));
    }
    Ok(())
}

pub fn is_healthy(metrics: SocketAddr) -> bool {
    let ask = || {
        let mut stream = TcpStream::connect(metrics)?;
        stream.set_read_timeout(Some(Duration::from_secs(1)))?;
        stream.write_all(b"GET /healthz HTTP/1.1\r\nhost: namegate\r\n\r\n")?;
        let mut status = [0; 12];
        stream.read_exact(&mut status).map(|()| status)
    };
    ask().is_ok_and(|status| status.ends_with(b"200"))
}

//! The ceiling for DoQ: quinn as it comes, sending each query back with QR set.

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;

use namegate::settings::Tls;
use namegate::tls::Certificates;
use namegate_core::client::Transport;
use quinn::crypto::rustls::QuicServerConfig;
use tokio::task::spawn_local;

/// It reads its certificate from the current directory.
pub fn serve(port: u16) -> anyhow::Result<()> {
    let settings = Tls {
        certificate: Path::new("cert.pem").into(),
        key: Path::new("key.pem").into(),
        more: Vec::new(),
    };
    let tls = Arc::new(Certificates::load(&settings)?).server_config(Transport::Doq)?;
    let config = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls)?));
    crate::block_on(async {
        let endpoint = quinn::Endpoint::server(config, (Ipv4Addr::UNSPECIFIED, port).into())?;
        while let Some(incoming) = endpoint.accept().await {
            spawn_local(async move {
                let Ok(connection) = incoming.await else {
                    return;
                };
                while let Ok((send, receive)) = connection.accept_bi().await {
                    spawn_local(echo(send, receive));
                }
            });
        }
        Ok(())
    })
}

async fn echo(mut send: quinn::SendStream, mut receive: quinn::RecvStream) -> Option<()> {
    let mut frame = receive.read_to_end(4096).await.ok()?;
    *frame.get_mut(4)? |= 0x80;
    send.write_chunk(frame.into()).await.ok()?;
    send.finish().ok()
}

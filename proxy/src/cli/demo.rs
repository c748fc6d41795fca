//! `namegate demo`: the real proxy, with a small backend of its own that answers by the PROXY
//! header.

use std::net::{Ipv4Addr, SocketAddr, TcpListener as StdListener, UdpSocket};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};
use namegate_core::client::Transport;
use namegate_core::name::Name;
use namegate_core::wire::proxy::{self, Origin};
use namegate_core::wire::{build_query, class, flag, rtype, write_frame};
use serde::Serialize;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use super::output::{Exit, Failure, Output};
use super::{Outcome, files, serve};
use crate::client::{Target, read_frame};
use crate::server::StartMode;
use crate::settings::Settings;
use crate::worker::read_proxy_header;
use crate::{telemetry, tls};

const TENANTS: [(&str, Ipv4Addr); 2] = [
    ("acme", Ipv4Addr::new(127, 0, 1, 1)),
    ("globex", Ipv4Addr::new(127, 0, 1, 2)),
];
const NAME: &str = "db.internal";

pub async fn run(once: bool, output: Output) -> Outcome {
    let backend = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let directory = tempfile::Builder::new()
        .prefix("namegate-demo-")
        .tempdir()?;
    let port = free_port(5353)?;
    let quic_port = free_port(8853)?;
    write_files(directory.path(), backend.local_addr()?, port, quic_port)?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = backend.accept().await {
            tokio::spawn(answer_connection(stream));
        }
    });
    let config = directory.path().join("namegate.toml");
    let settings = Settings::load(&config).map_err(Failure::Diagnostics)?;
    let _logs = telemetry::start_logs(&settings.log);
    let server = serve::start(settings, StartMode::Fresh).await?;

    let mut answers = Vec::new();
    for (tenant, address) in TENANTS {
        for (transport, port) in [
            (Transport::Udp, port),
            (Transport::Tcp, port),
            (Transport::Doq, quic_port),
        ] {
            let asking = ask(Target::new(transport, (address, port).into()));
            let answer = tokio::time::timeout(Duration::from_secs(5), asking)
                .await
                .context("no answer")?;
            let answer = answer.with_context(|| format!("asking {address} over {transport}"))?;
            answers.push(Answer {
                tenant,
                asked: address,
                transport,
                answer,
            });
        }
    }
    let result = json!({
        "name": NAME,
        "answers": answers,
        "port": port,
        "doq_port": quic_port,
        "config": config,
    });
    output.show(&result, || {
        let mut lines = answer_lines(&answers);
        lines.push(if once {
            "\nWithout --once it keeps serving, and you can try:\n".into()
        } else {
            "\nIt is serving now; Ctrl-C stops it. Try:\n".into()
        });
        lines.extend(suggestions(port, quic_port, &config));
        lines
    });
    if !once {
        server.serve().await?;
    }
    Ok(Exit::Done)
}

#[derive(Serialize)]
struct Answer {
    tenant: &'static str,
    asked: Ipv4Addr,
    transport: Transport,
    answer: String,
}

fn answer_lines(answers: &[Answer]) -> Vec<String> {
    let mut lines = vec![
        format!(
            "Two tenants ask for {NAME}. The address that they ask says who they are, a WASM policy"
        ),
        "picks the pool, and the backend learns the tenant from a PROXY v2 header.\n".into(),
        "  tenant  asks       over  answer".into(),
    ];
    for Answer {
        tenant,
        asked,
        transport,
        answer,
    } in answers
    {
        lines.push(format!("  {tenant:<7} {asked:<10} {transport:<5} {answer}"));
    }
    lines
}

fn suggestions(port: u16, quic_port: u16, config: &Path) -> Vec<String> {
    let [(_, acme), (_, globex)] = TENANTS;
    let config = config.display();
    vec![
        format!("  dig @{acme} -p {port} {NAME}"),
        format!("  dig @{globex} -p {port} {NAME} +tcp"),
        format!("  kdig @{acme} -p {quic_port} {NAME} +quic"),
        format!("  dig @{globex} -p {port} ads.example    # globex's own policy blocks this"),
        format!("  namegate explain {NAME} --to {acme} --config {config}"),
    ]
}

/// The first port from `wanted` on that is free for both tenants.
fn free_port(wanted: u16) -> anyhow::Result<u16> {
    let is_free = |port: &u16| {
        TENANTS.iter().all(|(_, ip)| {
            UdpSocket::bind((*ip, *port)).is_ok() && StdListener::bind((*ip, *port)).is_ok()
        })
    };
    (wanted..wanted + 100)
        .find(is_free)
        .context("127.0.1.1 and 127.0.1.2 cannot be bound; on macOS, add them as aliases of lo0")
}

fn write_files(
    directory: &Path,
    backend: SocketAddr,
    port: u16,
    quic_port: u16,
) -> Result<(), Failure> {
    let (certificate, key) = tls::self_signed(&["localhost"])?;
    let listeners = TENANTS.map(|(_, ip)| {
        format!(
            "[[listen]]\naddress = \"{ip}:{port}\"\n\
             [[listen]]\naddress = \"{ip}:{quic_port}\"\nprotocols = [\"doq\"]\n"
        )
    });
    let settings = format!(
        "rules = \"rules.toml\"\nlog.level = \"warn\"\n\
         tls = {{ certificate = \"cert.pem\", key = \"key.pem\" }}\n{}",
        listeners.concat()
    );
    let rules = include_str!("../../assets/demo-rules.toml")
        .replace("127.0.0.1:5301", &backend.to_string());
    let all = [
        ("namegate.toml", &*settings),
        ("rules.toml", &rules),
        ("cert.pem", &certificate),
        ("key.pem", &key),
    ];
    files::write_new(directory, &all)?;
    Ok(())
}

async fn ask(target: Target) -> anyhow::Result<String> {
    let query = build_query(
        0,
        flag::RD,
        NAME.parse::<Name>()?.wire(),
        rtype::A,
        class::IN,
    );
    let reply = Message::from_vec(&target.connect().await?.ask(&query).await?)?;
    let [answer] = &reply.answers[..] else {
        bail!("it got {}, with no address", reply.metadata.response_code)
    };
    Ok(answer.data.to_string())
}

/// Gives the tenant at 127.0.1.N the address 10.N.0.5 for every name.
async fn answer_connection(mut stream: TcpStream) -> anyhow::Result<()> {
    let header = read_proxy_header(&mut stream).await.context("no header")?;
    let tenant = match proxy::parse(&header).context("a bad header")? {
        Origin::Client {
            destination: SocketAddr::V4(asked),
            ..
        } => Some(asked.ip().octets()[3]),
        _ => None,
    };
    loop {
        let mut message = Message::from_vec(&read_frame(&mut stream).await?)?.into_response();
        ensure!(message.queries.len() == 1, "not one question");
        let question = &message.queries[0];
        match tenant {
            Some(tenant) if question.query_type == RecordType::A => {
                message.answers.push(Record::from_rdata(
                    question.name.clone(),
                    60,
                    RData::A(Ipv4Addr::new(10, tenant, 0, 5).into()),
                ));
            }
            Some(_) => {}
            None => message.metadata.response_code = ResponseCode::Refused,
        }
        message.metadata.recursion_available = true;
        message.metadata.authentic_data = false;
        message.edns = None;
        let mut frame = Vec::new();
        write_frame(&mut frame, &message.to_vec()?);
        stream.write_all(&frame).await?;
    }
}

//! What must hold of each parser, for any input. The fuzz targets and the seeded tests both call
//! these.

use std::net::IpAddr;

use hickory_proto::op::Message;
use namegate_core::cache::Stored;
use namegate_core::client::Transport;
use namegate_core::list::{List, Options, Wildcards};
use namegate_core::name::Name;
use namegate_core::pipeline::{Invalid, validate};
use namegate_core::rules::{NoFiles, ParsedRules};
use namegate_core::state::{GateTable, add_header, check_header};
use namegate_core::time::Time;
use namegate_core::wire::{
    Answer, Deframer, Ede, MessageRef, Outbound, Record, ResponseBuilder, frames, proxy, rtype,
};

pub fn message(bytes: &[u8]) {
    proxy_header(bytes);
    if let Ok(view) = MessageRef::parse(bytes) {
        agrees_with_hickory(view);
        as_reply(view);
    }
    let (query, is_sound) = match validate(bytes) {
        Ok(query) => (query, true),
        Err(Invalid::Refused(query, _)) => (query, false),
        Err(Invalid::NotAQuery) => return,
    };
    let builder = ResponseBuilder {
        query,
        transport: Transport::Udp,
    };
    let mut reply = Vec::new();
    builder.start(&mut reply, 0);
    builder.finish(
        &mut reply,
        2,
        &[],
        Some(Ede {
            code: 0,
            text: "why",
        }),
    );
    assert_eq!(
        MessageRef::parse(&reply)
            .expect("the proxy's own reply is sound")
            .question(),
        query.question()
    );

    if is_sound && query.opcode() == 0 {
        let tenant_option = Some((65431, &b"key"[..], [10, 0, 0, 1].into()));
        let mut sent = Vec::new();
        Outbound {
            query,
            tenant_option_codes: &[65431],
            tenant_option,
            subnet: None,
            relays_subnet: false,
            shared: false,
            omits_opt: false,
        }
        .write(&mut sent, 7);
        let relayed = MessageRef::parse(&sent).expect("what a backend gets is sound");
        assert_eq!((relayed.id(), relayed.question()), (7, query.question()));
    }
}

/// hickory also reads each record's data, so it may refuse more. It may never read something else.
fn agrees_with_hickory(view: MessageRef<'_>) {
    let Ok(message) = Message::from_vec(view.bytes) else {
        return;
    };
    assert_eq!(
        (
            message.metadata.id,
            u16::from(message.metadata.response_code)
        ),
        (view.id(), view.rcode())
    );
    assert_eq!(
        (message.edns.is_some(), message.queries.is_empty()),
        (view.has_opt(), view.question().is_empty())
    );
    if let Some(question) = message.queries.first() {
        assert!(
            question
                .name
                .iter()
                .eq(namegate_core::name::labels(view.name()))
        );
        assert_eq!(
            (question.query_type.into(), question.query_class.into()),
            (view.qtype(), view.qclass())
        );
    }
    let theirs = message
        .answers
        .iter()
        .chain(&message.authorities)
        .chain(&message.additionals);
    let ours: Vec<_> = view
        .records()
        .filter(|record| record.rtype != rtype::OPT)
        .collect();
    assert_eq!(theirs.clone().count(), ours.len());
    for (theirs, ours) in theirs.zip(ours) {
        let mut owner = Vec::new();
        view.write_name(ours.start, &mut owner)
            .expect("the name was checked");
        assert!(theirs.name.iter().eq(namegate_core::name::labels(&owner)));
        assert_eq!(u16::from(theirs.record_type()), ours.rtype);
    }
}

fn as_reply(view: MessageRef<'_>) {
    Answer::read(&view);
    let mut without_opt = Vec::new();
    if view.write_without_opt(&mut without_opt).is_some() {
        Stored::new(&without_opt, 0, Time(0));
        let builder = ResponseBuilder {
            query: view,
            transport: Transport::Udp,
        };
        builder.finish(&mut without_opt, view.rcode(), view.options(), None);
        assert!(without_opt.len() <= builder.size_limit());
    }
}

/// Whatever is accepted is a whole version 2 header, and its addresses are the ones in its bytes.
pub fn proxy_header(bytes: &[u8]) {
    let Some(origin) = proxy::parse(bytes) else {
        return;
    };
    assert!(bytes.starts_with(b"\r\n\r\n\0\r\nQUIT\n"));
    let size = proxy::header_size(bytes).expect("it starts a header");
    let body = &bytes[proxy::FIXED_SIZE..size];
    let proxy::Origin::Client {
        source,
        destination,
    } = origin
    else {
        return assert_eq!(bytes[12], 0x20, "the command is LOCAL");
    };
    assert_eq!(bytes[12], 0x21, "the command is PROXY");
    let families = if source.is_ipv4() {
        [0x11, 0x12]
    } else {
        [0x21, 0x22]
    };
    assert!(families.contains(&bytes[13]));
    let mut written = Vec::new();
    for address in [source, destination] {
        match address.ip() {
            IpAddr::V4(ip) => written.extend(ip.octets()),
            IpAddr::V6(ip) => written.extend(ip.octets()),
        }
    }
    written.extend(source.port().to_be_bytes());
    written.extend(destination.port().to_be_bytes());
    assert!(body.starts_with(&written));
}

/// The first two bytes say how the stream is cut, and how often the reader declines a message.
pub fn framing(bytes: &[u8]) {
    let [size, patience, stream @ ..] = bytes else {
        return;
    };
    let mut deframer = Deframer::default();
    let mut taken = Vec::new();
    let mut offers = 0;
    let mut take = |message: &[u8]| {
        offers += 1;
        let takes = offers % (2 + usize::from(*patience)) != 0;
        if takes {
            taken.push(message.to_vec());
        }
        takes
    };
    for piece in stream.chunks(1 + usize::from(*size)) {
        deframer.feed(piece, &mut take);
    }
    while deframer.holds_message() {
        deframer.feed(&[], &mut take);
    }
    assert_eq!(taken, frames(stream).collect::<Vec<_>>());
    assert_eq!(
        deframer.is_empty(),
        taken.iter().map(|message| 2 + message.len()).sum::<usize>() == stream.len()
    );
}

/// The bytes are tried as a whole file and as each kind of payload, since no fuzzer gets past a
/// checksum.
pub fn retained(bytes: &[u8]) {
    assert!(
        check_header("rules", bytes)
            .ok()
            .is_none_or(|payload| add_header("rules", payload) == bytes)
    );
    assert_eq!(
        check_header("rules", &add_header("rules", bytes)),
        Ok(bytes)
    );

    let (gates, _) = GateTable::from_lines(bytes);
    assert_eq!(GateTable::from_lines(&gates.to_lines()), (gates, true));

    let read = |text: &[u8]| {
        ParsedRules::read("rules", str::from_utf8(text).ok()?, &mut NoFiles)
            .ok()
            .filter(|it| it.diagnostics.is_empty())
    };
    if let Some(json) = read(bytes).map(|parsed| parsed.rules.canonical_json()) {
        assert_eq!(
            read(&json)
                .expect("what is retained reads back")
                .rules
                .canonical_json(),
            json
        );
    }
}

/// A list loads or names one of its lines, and neither its line ends nor `cover-name` changes which.
pub fn list(bytes: &[u8]) {
    let outcome = |bytes: &[u8], options| match List::parse(bytes, options) {
        Ok(list) => {
            for word in String::from_utf8_lossy(bytes).split_whitespace() {
                let Ok(name) = word.parse::<Name>() else {
                    continue;
                };
                let action = list.find(name.wire()).and_then(|it| it.action.as_ref());
                for record in action.map(|it| it.records(name.wire())).unwrap_or_default() {
                    assert!(!record.to_string().contains(char::is_control));
                }
            }
            Ok(list.len())
        }
        Err((line, error)) => {
            let ends = bytes.iter().filter(|byte| b"\r\n".contains(byte)).count();
            assert!((1..=ends + 1).contains(&(line as usize)), "{line}");
            assert!(!error.cause.contains(char::is_control) && !error.fix.is_empty());
            Err(line)
        }
    };
    let plain = outcome(bytes, Options::default());
    let covering = Options {
        wildcards: Some(Wildcards::CoverName),
        values: false,
    };
    assert_eq!(outcome(bytes, covering), plain);
    let with_values = Options {
        wildcards: None,
        values: true,
    };
    let _ = outcome(bytes, with_values);
    if let Ok(text) = str::from_utf8(bytes)
        && !text.contains('\r')
    {
        let windows = text.replace('\n', "\r\n");
        assert_eq!(outcome(windows.as_bytes(), Options::default()), plain);
    }
}

/// A record that is accepted prints as plain text, and without a warning it reads back from the
/// generic form.
pub fn record(bytes: &[u8]) {
    let (record, warning) = match Record::read(&String::from_utf8_lossy(bytes)) {
        Ok(read) => read,
        Err(error) => return assert!(!error.cause.is_empty() && !error.fix.is_empty()),
    };
    assert!(record.name.parse::<Name>().is_ok(), "{}", record.name);
    assert!(!record.to_string().contains(char::is_control), "{record:?}");
    if warning.is_none() {
        let Record { rtype, data, .. } = &record;
        let digits: String = data.iter().map(|byte| format!(" {byte:02x}")).collect();
        let generic = format!(". TYPE{rtype} \\# {}{digits}", data.len());
        assert_eq!(generic.parse().map(|it: Record| it.data), Ok(record.data));
    }
}

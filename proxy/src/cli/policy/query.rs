//! The parts of a case's query beside its name and type: class, flags and EDNS.

use std::net::IpAddr;

use namegate_core::diagnostic::{ParseError, suggest};
use namegate_core::document::{Fields, Node, Reader, Value};
use namegate_core::name::Name;
use namegate_core::net::Prefix;
use namegate_core::pipeline;
use namegate_core::wire::{HEADER, UDP_LIMIT, build_query, class, edns, flag, set_u16};

const FLAGS: [(&str, u16); 3] = [("rd", flag::RD), ("ad", flag::AD), ("cd", flag::CD)];
const CLASSES: [(&str, u16); 4] = [
    ("IN", class::IN),
    ("CH", class::CH),
    ("HS", 4),
    ("ANY", 255),
];
const EDNS_KEYS: &[&str] = &["udp_size", "dnssec_ok", "subnet", "options"];
/// Leaves room for the rest of a query.
const MAX_OPTION_BYTES: usize = 3500;

struct Edns {
    udp_size: u16,
    flags: u16,
    options: Vec<u8>,
}

/// The query in wire form.
pub fn read<'d>(reader: &mut Reader<'d>, case: &Fields<'d>, name: &Name, qtype: u16) -> Vec<u8> {
    let flags = match case.get("flags") {
        Some(node) => reader.list(node, |reader, item| read_word(reader, item, &FLAGS)),
        None => vec![flag::RD],
    };
    let flags = flags.into_iter().fold(0, |all, flag| all | flag);
    let class = case
        .get("class")
        .and_then(|node| read_word(reader, node, &CLASSES));
    let mut message = build_query(0, flags, name.wire(), qtype, class.unwrap_or(class::IN));
    let Some(node) = case.get("edns") else {
        return message;
    };
    if matches!(node.value, Value::Bool(true)) {
        return message;
    }
    message.truncate(message.len() - edns::OPT_SIZE);
    if matches!(node.value, Value::Bool(false)) {
        set_u16(&mut message, HEADER - 2, 0);
    } else if let Some(given) = read_edns(reader, node) {
        edns::write_opt(&mut message, given.udp_size, 0, given.flags, |out| {
            out.extend(&given.options);
        });
        if pipeline::validate(&message).is_err() {
            let cause = "the proxy would refuse these options before any policy saw them";
            reader.problem(
                node,
                cause,
                "check the lengths of the cookie and the subnet",
            );
        }
    }
    message
}

fn read_edns<'d>(reader: &mut Reader<'d>, node: &'d Node<'d>) -> Option<Edns> {
    let fields = reader.table(node, "a case's EDNS", EDNS_KEYS)?;
    let udp_size = fields
        .get("udp_size")
        .and_then(|it| reader.integer(it, 0..=u16::MAX));
    let dnssec_ok = fields.get("dnssec_ok").and_then(|it| reader.boolean(it));
    let mut options = Vec::new();
    if let Some(subnet) = fields.get("subnet").and_then(|it| reader.parsed(it)) {
        write_subnet(subnet, &mut options);
    }
    for option in reader.entries_of(fields.key("options")) {
        let code = option.key.parse().map_err(|_| {
            ParseError::new("is not an option's code", "write a number from 0 to 65535")
        });
        let code = reader.check(option, &option.key, code)?;
        let digits = reader.text(option)?;
        let data = hex::decode(digits.replace(' ', "")).map_err(|_| {
            ParseError::new(
                "is not an option's data",
                "write it in hexadecimal, like \"c0ffee\"",
            )
        });
        edns::write_option(&mut options, code, &[&reader.check(option, digits, data)?]);
    }
    if options.len() > MAX_OPTION_BYTES {
        let cause = format!("these options are over {MAX_OPTION_BYTES} bytes");
        reader.problem(node, cause, "shorten them");
        return None;
    }
    Some(Edns {
        udp_size: udp_size.unwrap_or(UDP_LIMIT),
        flags: if dnssec_ok == Some(true) {
            edns::DNSSEC_OK
        } else {
            0
        },
        options,
    })
}

fn write_subnet(subnet: Prefix, options: &mut Vec<u8>) {
    let (family, mut address) = match subnet.first() {
        IpAddr::V4(v4) => (1, v4.octets().to_vec()),
        IpAddr::V6(v6) => (2, v6.octets().to_vec()),
    };
    address.truncate(subnet.length().div_ceil(8).into());
    edns::write_option(
        options,
        edns::SUBNET,
        &[&[0, family, subnet.length(), 0], &address],
    );
}

fn read_word<'d>(
    reader: &mut Reader<'d>,
    node: &'d Node<'d>,
    known: &[(&str, u16)],
) -> Option<u16> {
    let text = reader.text(node)?;
    let found = known
        .iter()
        .find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
    let found = found.map(|(_, value)| *value).ok_or_else(|| {
        let fix = suggest(text, known.iter().map(|(word, _)| *word));
        ParseError::new("is not a known value", fix)
    });
    reader.check(node, text, found)
}

//! Makes one reply of the replies along a chain of aliases.

use hashbrown::HashSet;

use super::Reply;
use crate::outcome::Reason;
use crate::pipeline::LocalResponse;
use crate::wire::{Answer, MessageRef, Record, Response, edns, flag, get_u16, rcode, set_u16};

/// A reply that ended in an alias.
pub(super) struct Part {
    pub reply: Reply,
    /// Those of its records that lead to the next step's name.
    pub records: Vec<Record>,
    /// Its place in the request's steps.
    pub step: usize,
}

/// The last step gives the response code (RFC 6604 §3). If that is an error, the aliases are left
/// out.
pub(super) fn join(
    query: MessageRef<'_>,
    parts: &[Part],
    last: Reply,
) -> Result<(Response, Reason), LocalResponse> {
    let unusable = || LocalResponse::from(Reason::UnusableAlias);
    let mut records = Vec::new();
    if rcode::is_answer(last.rcode()) {
        for part in parts {
            records.extend_from_slice(&part.records);
        }
        // One DNAME may be on the way twice.
        let key = |it: &Record| (it.section as u8, it.rtype, it.name.clone(), it.data.clone());
        let known: HashSet<_> = records.iter().map(key).collect();
        for record in last.decode().ok_or_else(unusable)?.records {
            if !known.contains(&key(&record)) {
                records.push(record);
            }
        }
    } else if let Reply::Local(local) = last {
        return Err(LocalResponse {
            message: None,
            ..local
        });
    }
    let joined = Answer {
        rcode: last.rcode(),
        records,
    };
    let mut message = joined.encode_as_relayed(&query).map_err(|_| unusable())?;

    let all = || parts.iter().map(|part| &part.reply).chain([&last]);
    // AA is about the name that was asked (RFC 6604 §2.1), and AD about every record.
    let mut flags =
        get_u16(&message, 2) | flags_of(&parts[0].reply) & flag::AA | flags_of(&last) & flag::TC;
    if all().all(|reply| flags_of(reply) & flag::AD != 0) {
        flags |= flag::AD;
    }
    set_u16(&mut message, 2, flags);

    let is_stale = all().any(|reply| reply.reason() == Reason::Stale);
    let reason = match &last {
        Reply::Relayed(..) if is_stale && rcode::is_answer(last.rcode()) => Reason::Stale,
        _ => last.reason(),
    };
    let options = options(
        &last,
        all()
            .filter_map(subnet_option)
            .max_by_key(|payload| payload.get(3).copied()),
    );
    Ok((
        Response {
            message,
            options,
            rcode: joined.rcode,
            signed: None,
            backend: last.backend(),
        },
        reason,
    ))
}

fn flags_of(reply: &Reply) -> u16 {
    reply.message().map_or(0, |message| get_u16(message, 2))
}

fn subnet_option(reply: &Reply) -> Option<&[u8]> {
    match reply {
        Reply::Relayed(response, _) => edns::find(&response.options, edns::SUBNET),
        Reply::Local(_) => None,
    }
}

/// Those of the last step. The whole reply holds only for `subnet`, the narrowest of any step (RFC
/// 7871 §7.2.1).
fn options(last: &Reply, subnet: Option<&[u8]>) -> Vec<u8> {
    let mut options = Vec::new();
    match last {
        Reply::Relayed(response, _) => {
            for (code, payload) in edns::options(&response.options) {
                if code != edns::SUBNET {
                    edns::write_option(&mut options, code, &[payload]);
                }
            }
        }
        Reply::Local(local) => {
            if let Some(error) = local.extended_error() {
                error.write(&mut options);
            }
        }
    }
    if let Some(subnet) = subnet {
        edns::write_option(&mut options, edns::SUBNET, &[subnet]);
    }
    options
}

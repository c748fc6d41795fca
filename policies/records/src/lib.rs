//! `builtin:records`: answers some names itself, like a hosts file with every record type.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;

use namegate_policy::{
    Interests, Policy, Query, ResourceRecord, Response, ResponsePolicy, ResponseVerdict, Verdict,
    Zones, export_policy, host, name, rcode, rtype,
};
use serde::Deserialize;

const CLASS_IN: u16 = 1;
/// Also ends a loop of aliases.
const MAX_ALIASES: usize = 8;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    /// Lines of a zone file or of a hosts file. An owner that starts with `*.` stands for every
    /// name below it.
    records: Vec<String>,
    /// Zones that hold nothing else: their other names get NXDOMAIN, and never reach a backend.
    #[serde(default)]
    zones: Zones,
    /// Answer only when the name's pool has failed, or has said SERVFAIL.
    #[serde(default)]
    standby: bool,
}

/// A tree would take most of the fuel that the largest settings have to start with.
type ByOwner = HashMap<String, Vec<ResourceRecord>, BuildHasherDefault<DefaultHasher>>;

struct Records {
    by_owner: ByOwner,
    dnames: Vec<ResourceRecord>,
    zones: Zones,
    standby: bool,
}

fn parents(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(dot, _)| &name[dot + 1..])
}

/// The host reads one record at a time, after the directives that are in force. So a directive is
/// checked by putting a record after it.
#[derive(Default)]
struct LineReader {
    origin: String,
    ttl: String,
    records: Vec<ResourceRecord>,
}

impl LineReader {
    fn read(&mut self, line: &str) -> Result<(), String> {
        match line.bytes().next() {
            None => return Ok(()),
            Some(b'#' | b';') if !line.contains('\n') => return Ok(()),
            Some(b'$') if self.read_directive(line)? => return Ok(()),
            _ => {}
        }
        let record = if self.origin.is_empty() && self.ttl.is_empty() {
            host::parse_record(line)
        } else {
            host::parse_record(&[&self.origin[..], &self.ttl[..], line].concat())
        };
        match record {
            Ok(record) => self.records.push(record),
            Err(why) => match first_word(line).parse() {
                Ok(address) => self.read_hosts_line(address, line)?,
                Err(_) => return Err(why),
            },
        }
        Ok(())
    }

    /// Whether the line is one.
    fn read_directive(&mut self, line: &str) -> Result<bool, String> {
        let first = first_word(line);
        if first.eq_ignore_ascii_case("$TTL") {
            host::parse_record(&format!("{line}\n. TXT x"))?;
            self.ttl = format!("{line}\n");
        } else if first.eq_ignore_ascii_case("$ORIGIN") {
            let apex = host::parse_record(&format!("{}{line}\n@ TXT x", self.origin))?.name;
            self.origin = format!("$ORIGIN {}.\n", apex.trim_end_matches('.'));
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn read_hosts_line(&mut self, address: IpAddr, line: &str) -> Result<(), String> {
        let rtype = if address.is_ipv4() { "A" } else { "AAAA" };
        let text = line.split(['#', ';']).next().unwrap_or_default();
        let names = &text[first_word(text).len()..];
        if names.trim().is_empty() {
            return Err(format!(
                "{line:?} has no name; write it like \"10.0.0.5 db.lab\""
            ));
        }
        for name in names.split_whitespace() {
            let record = host::parse_record(&format!("{}{name} {rtype} {address}", self.ttl))?;
            self.records.push(record);
        }
        Ok(())
    }
}

fn first_word(line: &str) -> &str {
    line.split_whitespace().next().unwrap_or_default()
}

impl Records {
    fn answer(&self, query: &Query) -> Verdict {
        if query.qclass != CLASS_IN {
            return Verdict::Pass;
        }
        let follows_aliases = ![rtype::CNAME, rtype::ANY].contains(&query.qtype);
        let mut name = query.name.clone();
        let mut records = Vec::new();
        for _ in 0..MAX_ALIASES {
            if let Some(dname) = self.dname_above(&name) {
                records.push(dname.clone());
                let Some(alias) = alias_under(dname, &name) else {
                    let rcode = rcode::YXDOMAIN;
                    return Verdict::Answer(Response { rcode, records });
                };
                let target = alias.target().filter(|_| follows_aliases);
                records.push(alias);
                match target {
                    Some(target) => name = target,
                    None => return Verdict::answer(records),
                }
                continue;
            }
            let Some(set) = self.at(&name) else {
                return if self.zones.cover(&name) {
                    Verdict::Answer(Response {
                        rcode: rcode::NXDOMAIN,
                        records,
                    })
                } else if records.is_empty() {
                    Verdict::Pass
                } else {
                    Verdict::answer(records)
                };
            };
            for record in set {
                if query.qtype == rtype::ANY || [query.qtype, rtype::CNAME].contains(&record.rtype)
                {
                    records.push(ResourceRecord {
                        name: name.clone(),
                        ..record.clone()
                    });
                }
            }
            let alias = set
                .first()
                .filter(|record| follows_aliases && record.rtype == rtype::CNAME);
            match alias.and_then(ResourceRecord::target) {
                Some(target) => name = target,
                None => return Verdict::answer(records),
            }
        }
        Verdict::refuse(rcode::SERVFAIL, "too many aliases")
    }

    fn at(&self, name: &str) -> Option<&Vec<ResourceRecord>> {
        self.by_owner
            .get(name)
            .or_else(|| parents(name).find_map(|parent| self.by_owner.get(&format!("*.{parent}"))))
    }

    /// The highest DNAME above `name`, which hides any others.
    fn dname_above(&self, name: &str) -> Option<&ResourceRecord> {
        self.dnames
            .iter()
            .filter(|dname| dname.name != name && name::is_within(name, &dname.name))
            .min_by_key(|dname| dname.name.len())
    }
}

/// The CNAME that a DNAME stands for (RFC 6672), unless its target would be too long.
fn alias_under(dname: &ResourceRecord, name: &str) -> Option<ResourceRecord> {
    let (target, _) = name::read(&dname.data)?;
    let labels = name.strip_suffix(&dname.name)?;
    Some(ResourceRecord {
        name: name.into(),
        rtype: rtype::CNAME,
        data: name::to_wire(&format!("{labels}{}", target.trim_end_matches('.')))?,
        ..dname.clone()
    })
}

impl Policy for Records {
    type Settings = Settings;

    fn new(settings: Settings) -> Result<Self, String> {
        let Settings {
            records,
            zones,
            standby,
        } = settings;
        let mut mistakes = Vec::new();
        let mut reader = LineReader::default();
        for (index, line) in records.iter().enumerate() {
            if let Err(why) = reader.read(line.trim()) {
                mistakes.push(format!("settings.records[{index}]: {why}"));
            }
        }
        if standby && !zones.is_empty() {
            mistakes.push("settings.zones: a standby denies no name; remove `zones`".into());
        }
        let mut by_owner = ByOwner::default();
        by_owner.reserve(reader.records.len());
        let mut dnames = Vec::new();
        for record in reader.records {
            if record.rtype == rtype::DNAME {
                dnames.push(record.clone());
            }
            // A name with records below it exists. NXDOMAIN would tell resolvers that those do not.
            for parent in parents(&record.name).filter(|parent| zones.cover(parent)) {
                if !by_owner.contains_key(parent) {
                    by_owner.insert(parent.into(), Vec::new());
                }
            }
            by_owner
                .entry(record.name.clone())
                .or_default()
                .push(record);
        }
        for (name, set) in &by_owner {
            if set.len() > 1 && set.iter().any(|record| record.rtype == rtype::CNAME) {
                mistakes.push(format!(
                    "settings.records: {name} has a CNAME beside other records; keep one of them"
                ));
            }
        }
        if !mistakes.is_empty() {
            return Err(mistakes.join("\n"));
        }
        Ok(Self {
            dnames,
            by_owner,
            zones,
            standby,
        })
    }

    fn on_query(&mut self, query: &Query) -> Verdict {
        if self.standby {
            return Verdict::Pass;
        }
        self.answer(query)
    }
}

impl ResponsePolicy for Records {
    fn interests(&self) -> Interests {
        let mut rcodes = Vec::new();
        if self.standby {
            rcodes.extend([rcode::SERVFAIL, rcode::POOL_FAILED]);
        }
        Interests {
            always: false,
            rtypes: Vec::new(),
            rcodes,
        }
    }

    fn on_response(&mut self, query: &Query, _: Response) -> ResponseVerdict {
        match self.answer(query) {
            // What the pool has beside these records is not known, so nothing is denied.
            Verdict::Answer(response) if !response.records.is_empty() => {
                let failure = host::pool_failure();
                host::note_reason(failure.as_deref().unwrap_or("the pool said SERVFAIL"));
                host::metric_add("stood_in", 1);
                ResponseVerdict::Replace(response)
            }
            _ => ResponseVerdict::Keep,
        }
    }
}

export_policy!(Records, responses);

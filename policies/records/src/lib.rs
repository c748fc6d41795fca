//! `builtin:records`: answers some names itself, like a hosts file with every record type.

use std::collections::BTreeMap;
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

struct Records {
    by_owner: BTreeMap<String, Vec<ResourceRecord>>,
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
        let Self {
            origin,
            ttl,
            records,
        } = self;
        let first = line.split_whitespace().next().unwrap_or("#");
        if first.starts_with(['#', ';']) && !line.contains('\n') {
            return Ok(());
        }
        if first.eq_ignore_ascii_case("$TTL") {
            host::parse_record(&format!("{line}\n. TXT x"))?;
            *ttl = format!("{line}\n");
            return Ok(());
        }
        if first.eq_ignore_ascii_case("$ORIGIN") {
            let apex = host::parse_record(&format!("{origin}{line}\n@ TXT x"))?.name;
            *origin = format!("$ORIGIN {}.\n", apex.trim_end_matches('.'));
            return Ok(());
        }
        let record = host::parse_record(&format!("{origin}{ttl}{line}"));
        let (Err(_), Ok(address)) = (&record, first.parse::<IpAddr>()) else {
            records.push(record?);
            return Ok(());
        };
        let rtype = if address.is_ipv4() { "A" } else { "AAAA" };
        let text = line[first.len()..]
            .split(['#', ';'])
            .next()
            .unwrap_or_default();
        if text.trim().is_empty() {
            return Err(format!(
                "{line:?} has no name; write it like \"10.0.0.5 db.lab\""
            ));
        }
        for name in text.split_whitespace() {
            let record = host::parse_record(&format!("{ttl}{name} {rtype} {address}"))?;
            records.push(record);
        }
        Ok(())
    }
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

    /// The DNAME that lies above `name`.
    fn dname_above(&self, name: &str) -> Option<&ResourceRecord> {
        self.dnames
            .iter()
            .find(|dname| dname.name != name && name::is_within(name, &dname.name))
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
        let mut by_owner: BTreeMap<String, Vec<ResourceRecord>> = BTreeMap::new();
        for record in reader.records {
            // A name with records below it exists. NXDOMAIN would tell resolvers that those do not.
            for parent in parents(&record.name).filter(|parent| zones.cover(parent)) {
                by_owner.entry(parent.into()).or_default();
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
        let dnames = by_owner
            .values()
            .flatten()
            .filter(|it| it.rtype == rtype::DNAME);
        Ok(Self {
            dnames: dnames.cloned().collect(),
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

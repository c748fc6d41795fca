//! `builtin:records`: answers some names itself, like a hosts file with every record type.

use std::collections::BTreeMap;

use namegate_policy::{
    Policy, Query, ResourceRecord, Response, Verdict, Zones, export_policy, host, rcode, rtype,
};
use serde::Deserialize;

const CLASS_IN: u16 = 1;
/// Also ends a loop of aliases.
const MAX_ALIASES: usize = 8;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    /// Lines of a zone file. An owner that starts with `*.` stands for every name below it.
    records: Vec<String>,
    /// Zones that hold nothing else: their other names get NXDOMAIN, and never reach a backend.
    #[serde(default)]
    zones: Zones,
}

struct Records {
    by_owner: BTreeMap<String, Vec<ResourceRecord>>,
    zones: Zones,
}

fn parents(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(dot, _)| &name[dot + 1..])
}

impl Records {
    fn at(&self, name: &str) -> Option<&Vec<ResourceRecord>> {
        self.by_owner
            .get(name)
            .or_else(|| parents(name).find_map(|parent| self.by_owner.get(&format!("*.{parent}"))))
    }
}

impl Policy for Records {
    type Settings = Settings;

    fn new(Settings { records, zones }: Settings) -> Result<Self, String> {
        let mut by_owner: BTreeMap<String, Vec<ResourceRecord>> = BTreeMap::new();
        for line in records {
            let record = host::parse_record(&line)?;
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
                return Err(format!(
                    "{name} has a CNAME beside other records; keep one or the other"
                ));
            }
        }
        Ok(Self { by_owner, zones })
    }

    fn on_query(&mut self, query: &Query) -> Verdict {
        if query.qclass != CLASS_IN {
            return Verdict::Pass;
        }
        let follows_aliases = ![rtype::CNAME, rtype::ANY].contains(&query.qtype);
        let mut name = query.name.clone();
        let mut records = Vec::new();
        for _ in 0..MAX_ALIASES {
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
}

export_policy!(Records);

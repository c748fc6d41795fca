//! `builtin:rewrite`: answers the names in one zone with the records of another. The client sees
//! only its own names.

mod rules;

use namegate_policy::{
    Policy, Query, ResourceRecord, Response, Section, Verdict, export_policy, host, name, rcode,
    rtype,
};
use serde::Deserialize;

use self::rules::{Rule, Rules};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    rules: Vec<Rule>,
}

struct Rewrite {
    rules: Rules,
}

impl Policy for Rewrite {
    type Settings = Settings;

    fn new(settings: Settings) -> Result<Self, String> {
        Ok(Self {
            rules: Rules::new(settings.rules)?,
        })
    }

    fn on_query(&mut self, query: &Query) -> Verdict {
        let Some(rule) = self.rules.matching(&query.name) else {
            return Verdict::Pass;
        };
        // This policy's own questions come here too, and a name is rewritten only once.
        if self.rules.is_target(&query.name) && host::is_follow_up() {
            return Verdict::Pass;
        }
        if host::is_signed() {
            return Verdict::refuse(rcode::REFUSED, "a signed query cannot be rewritten");
        }
        let Some(target) = rule.forward(&query.name) else {
            // As for a DNAME (RFC 6672 §2.2).
            return Verdict::refuse(rcode::YXDOMAIN, "the rewritten name is over 255 bytes");
        };
        let Some(reply) = host::ask(&target, query.qtype) else {
            return Verdict::Pass;
        };
        host::metric_add("rewritten", 1);
        Verdict::Answer(self.map_back(query, rule, reply))
    }
}

impl Rewrite {
    fn map_back(&self, query: &Query, rule: &Rule, mut reply: Response) -> Response {
        if !reply.is_answer() {
            return reply.without_records();
        }
        // They prove things about other names.
        reply
            .records
            .retain(|record| !matches!(record.rtype, rtype::RRSIG | rtype::NSEC | rtype::NSEC3));
        for record in &mut reply.records {
            if let Some(owner) = self.rules.backward(&record.name, rule) {
                record.name = owner;
            }
            if let Some(data) = self.map_data_back(record, rule) {
                record.data = data;
            }
        }
        // A CNAME from the new name to the old one now leads to itself.
        reply.records.retain(|record| {
            record.rtype != rtype::CNAME || record.target().as_ref() != Some(&record.name)
        });
        drop_unused_dnames(&mut reply, query);
        self.fit_authority(&mut reply, query);
        reply
    }

    /// `None` if the data holds no names.
    fn map_data_back(&self, record: &ResourceRecord, rule: &Rule) -> Option<Vec<u8>> {
        let (head, mut rest) = record.data.split_at_checked(first_name_at(record)?)?;
        let mut data = Vec::with_capacity(2 * record.data.len());
        data.extend_from_slice(head);
        let names = if record.rtype == rtype::SOA { 2 } else { 1 };
        for _ in 0..names {
            let (inner, after) = name::read(rest)?;
            match self.rules.backward(&inner, rule) {
                Some(own) => data.extend_from_slice(&name::to_wire(&own)?),
                None => data.extend_from_slice(&rest[..rest.len() - after.len()]),
            }
            rest = after;
        }
        data.extend_from_slice(rest);
        Some(data)
    }

    /// A strict client accepts only the SOA and NS of a zone that holds the last name of the chain.
    /// Those of a zone above `to` have not been mapped, so they may not.
    fn fit_authority(&self, reply: &mut Response, query: &Query) {
        if !reply
            .records
            .iter()
            .any(|record| record.section == Section::Authority)
        {
            return;
        }
        let last = reply.last_name(query);
        let rule = self.rules.matching(&last);
        reply.records.retain_mut(|record| {
            if record.section != Section::Authority || name::is_within(&last, &record.name) {
                return true;
            }
            match rule {
                Some(rule) if record.rtype == rtype::SOA => {
                    record.name = rule.from.as_str().into();
                    true
                }
                _ => false,
            }
        });
    }
}

/// Where the names in a record's data begin, for the types that have any.
fn first_name_at(record: &ResourceRecord) -> Option<usize> {
    match record.rtype {
        rtype::CNAME | rtype::DNAME | rtype::NS | rtype::PTR | rtype::SOA => Some(0),
        rtype::MX | rtype::SVCB | rtype::HTTPS => Some(2),
        rtype::SRV => Some(6),
        rtype::NAPTR => {
            // After two numbers come the flags, the services and the expression.
            let mut at = 4;
            for _ in 0..3 {
                at += 1 + usize::from(*record.data.get(at)?);
            }
            Some(at)
        }
        _ => None,
    }
}

/// A DNAME above `to` no longer explains the CNAME that was made from it, and a client that checks
/// would reject the two together. The CNAME alone says the same.
fn drop_unused_dnames(reply: &mut Response, query: &Query) {
    if !reply
        .records
        .iter()
        .any(|record| record.rtype == rtype::DNAME)
    {
        return;
    }
    let cnames: Vec<(String, String)> = reply
        .records
        .iter()
        .filter(|record| record.rtype == rtype::CNAME)
        .filter_map(|record| Some((record.name.clone(), record.target()?)))
        .collect();
    let last = reply.last_name(query);
    reply.records.retain(|record| {
        if record.rtype != rtype::DNAME || record.name == last {
            return true;
        }
        let Some((zone, _)) = name::read(&record.data) else {
            return false;
        };
        cnames.iter().any(|(owner, target)| {
            let labels = owner.strip_suffix(&record.name);
            labels.is_some() && labels == target.strip_suffix(&zone)
        })
    });
}

export_policy!(Rewrite);

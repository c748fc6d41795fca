//! `builtin:reply-filter`: keeps the TTLs of replies within bounds, and removes records by type.

use namegate_policy::{
    Interests, Policy, Query, RecordType, Response, ResponsePolicy, ResponseVerdict, Tags, Verdict,
    Zones, export_policy, host,
};
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ReplyFilter {
    min_ttl: Option<u32>,
    max_ttl: Option<u32>,
    /// Their signatures go with them.
    drop_types: Vec<RecordType>,
    /// Empty stands for every name.
    suffix: Zones,
    tags: Tags,
}

impl ReplyFilter {
    fn clamps(&self) -> bool {
        self.min_ttl.is_some() || self.max_ttl.is_some()
    }

    /// Gives whether it changed any.
    fn clamp(&self, response: &mut Response) -> bool {
        let least = self.min_ttl.unwrap_or(0);
        let most = self.max_ttl.unwrap_or(u32::MAX);
        let mut has_changed = false;
        for record in &mut response.records {
            let ttl = record.ttl.clamp(least, most);
            has_changed |= ttl != record.ttl;
            record.ttl = ttl;
        }
        has_changed
    }
}

impl Policy for ReplyFilter {
    type Settings = Self;

    fn new(filter: Self) -> Result<Self, String> {
        if !filter.clamps() && filter.drop_types.is_empty() {
            return Err("it does nothing; give it `min_ttl`, `max_ttl` or `drop_types`".into());
        }
        if filter.min_ttl.unwrap_or(0) > filter.max_ttl.unwrap_or(u32::MAX) {
            return Err("settings.min_ttl: it is above `max_ttl`; lower it".into());
        }
        Ok(filter)
    }

    fn on_query(&mut self, _: &Query) -> Verdict {
        Verdict::Pass
    }
}

impl ResponsePolicy for ReplyFilter {
    fn interests(&self) -> Interests {
        Interests {
            always: self.clamps(),
            rtypes: self.drop_types.iter().map(|rtype| rtype.0).collect(),
            rcodes: Vec::new(),
        }
    }

    fn on_response(&mut self, query: &Query, mut response: Response) -> ResponseVerdict {
        if !(self.suffix.is_empty() || self.suffix.cover(&query.name)) || !self.tags.are_set() {
            return ResponseVerdict::Keep;
        }
        let count = response.records.len();
        response.records.retain(|record| {
            let is_dropped = |rtype| self.drop_types.contains(&RecordType(rtype));
            !is_dropped(record.rtype) && !is_dropped(record.type_covered())
        });
        // Any change breaks a TSIG signature, and a TTL is not worth that.
        let has_clamped = self.clamp(&mut response) && !host::is_signed();
        if has_clamped || response.records.len() < count {
            ResponseVerdict::Replace(response)
        } else {
            ResponseVerdict::Keep
        }
    }
}

export_policy!(ReplyFilter, responses);

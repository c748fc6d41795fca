//! `builtin:blocklist`: stops the names in its lists, and the names that are aliases of them.

mod sinkhole;

use std::net::IpAddr;

use namegate_policy::host::{self, List, Listing, RpzAction};
use namegate_policy::{
    Action, Interests, Policy, Query, ResourceRecord, Response, ResponsePolicy, ResponseVerdict,
    Tags, Transport, Verdict, Zones, export_policy, rtype,
};
use serde::Deserialize;

use self::sinkhole::Sinkhole;

const REASON: &str = "on a blocklist";
/// The Extended DNS Error of a refusal, which a made-up answer gets too (RFC 8914 §4.16).
const BLOCKED: u16 = 15;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    /// Zones to block, beside those in the lists.
    names: Zones,
    /// Zones that are never blocked.
    except: Zones,
    /// The lists that hold exceptions. Every other list blocks.
    allow: Vec<List>,
    action: Option<BlockingAction>,
    /// Answer with this, in place of an `action`.
    sinkhole: Option<Sinkhole>,
    sinkhole_ttl: u32,
    /// Do what an RPZ's rule says. Other entries still get the `action` or the `sinkhole`.
    rpz_actions: bool,
    /// Also block a reply whose CNAME leads to a blocked name.
    cnames: bool,
    /// Also block a reply with an address that a list holds.
    addresses: bool,
    /// Only queries with these tags are blocked.
    tags: Tags,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            names: Zones::default(),
            except: Zones::default(),
            allow: Vec::new(),
            action: None,
            sinkhole: None,
            sinkhole_ttl: 60,
            rpz_actions: false,
            cnames: true,
            addresses: false,
            tags: Tags::default(),
        }
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Action")]
struct BlockingAction(Action);

impl TryFrom<Action> for BlockingAction {
    type Error = &'static str;

    fn try_from(action: Action) -> Result<Self, Self::Error> {
        match action {
            Action::Truncate => {
                Err("truncate blocks nothing; use nxdomain, nodata, refuse, servfail or drop")
            }
            _ => Ok(Self(action)),
        }
    }
}

struct Blocklist {
    settings: Settings,
    blocking: Vec<List>,
}

/// Why a query is blocked.
struct Hit<'a> {
    /// `None` for the `names` in the settings.
    list: Option<&'a List>,
    /// The name or the address that is listed.
    subject: String,
    action: Option<RpzAction>,
}

impl Blocklist {
    /// `may_truncate` says whether an RPZ's `rpz-tcp-only` can be obeyed.
    fn find_name(&self, name: &str, may_truncate: bool) -> Option<Hit<'_>> {
        let hit = |list, action| Hit {
            list,
            subject: name.into(),
            action,
        };
        let mut found = None;
        if self.settings.names.cover(name) {
            found = Some(hit(None, None));
        } else {
            for list in &self.blocking {
                if list.lookup(name) != Listing::Listed {
                    continue;
                }
                let entry = self.settings.rpz_actions.then(|| list.find(name));
                let action = entry.flatten().and_then(|entry| entry.action);
                // It must not hide another list's block.
                if action != Some(RpzAction::TcpOnly) {
                    found = Some(hit(Some(list), action));
                    break;
                } else if may_truncate {
                    found = Some(hit(Some(list), action));
                }
            }
        }
        found.filter(|_| !self.is_excepted(name))
    }

    fn find_address(&self, address: IpAddr) -> Option<Hit<'_>> {
        self.blocking.iter().find_map(|list| {
            let entry = list.find_address(address)?;
            let action = entry.action.filter(|_| self.settings.rpz_actions);
            let blocks = entry.listing == Listing::Listed && action != Some(RpzAction::TcpOnly);
            blocks.then(|| Hit {
                list: Some(list),
                subject: address.to_string(),
                // The proxy gives local data only for names.
                action: action.filter(|action| *action != RpzAction::LocalData),
            })
        })
    }

    fn find_in_record(&self, record: &ResourceRecord) -> Option<Hit<'_>> {
        match record.address() {
            Some(address) if self.settings.addresses => self.find_address(address),
            None if self.settings.cnames && record.rtype == rtype::CNAME => {
                self.find_name(&record.target()?, false)
            }
            _ => None,
        }
    }

    fn is_excepted(&self, name: &str) -> bool {
        let settings = &self.settings;
        settings.except.cover(name)
            || settings.sinkhole.as_ref().is_some_and(|it| it.is_at(name))
            || (settings.allow.iter()).any(|list| list.lookup(name) != Listing::Absent)
            || (self.blocking.iter()).any(|list| list.lookup(name) == Listing::Excepted)
    }

    fn block(&self, query: &Query, hit: &Hit<'_>) -> Verdict {
        host::metric_add("blocked", 1);
        let place = match hit.list {
            Some(list) => [" is in list ", &list.name],
            None => [" is under ", "`names`"],
        };
        host::note_reason(&[&hit.subject, place[0], place[1]].concat());
        let action = match (hit.action, hit.list, &self.settings.sinkhole) {
            (Some(RpzAction::Nxdomain), ..) => Action::Nxdomain,
            (Some(RpzAction::Nodata), ..) => Action::Nodata,
            (Some(RpzAction::Drop), ..) => Action::Drop,
            (Some(RpzAction::TcpOnly), ..) => Action::Truncate,
            (Some(RpzAction::LocalData), Some(list), _) => {
                return made_up(query, list.local_data(&hit.subject, query.qtype));
            }
            (.., Some(sinkhole)) => {
                return made_up(query, sinkhole.records(query, self.settings.sinkhole_ttl));
            }
            _ => self.settings.action.map_or(Action::Nxdomain, |it| it.0),
        };
        action.verdict(REASON)
    }
}

fn made_up(query: &Query, mut records: Vec<ResourceRecord>) -> Verdict {
    records.retain(|record| record.class == query.qclass);
    for record in &mut records {
        record.name.clone_from(&query.name);
    }
    host::set_extended_error(BLOCKED, REASON);
    Verdict::answer(records)
}

impl Policy for Blocklist {
    type Settings = Settings;

    fn new(settings: Settings) -> Result<Self, String> {
        let mut blocking = List::all();
        blocking.retain(|list| !settings.allow.iter().any(|it| it.name == list.name));
        let mut mistakes = Vec::new();
        if blocking.is_empty() && settings.names.is_empty() {
            mistakes.push(
                "settings: it has nothing to block; give it `names`, or add \
                 lists = { ads = \"FILE\" } to the policy",
            );
        }
        if settings.action.is_some() && settings.sinkhole.is_some() {
            mistakes.push("settings.sinkhole: it takes the place of `action`; keep one of them");
        }
        if !mistakes.is_empty() {
            return Err(mistakes.join("\n"));
        }
        Ok(Self { settings, blocking })
    }

    fn on_query(&mut self, query: &Query) -> Verdict {
        match self.find_name(&query.name, query.came_over(Transport::Udp)) {
            Some(hit) if self.settings.tags.are_set() => self.block(query, &hit),
            _ => Verdict::Pass,
        }
    }
}

impl ResponsePolicy for Blocklist {
    fn interests(&self) -> Interests {
        let mut rtypes = Vec::new();
        if self.settings.cnames {
            rtypes.push(rtype::CNAME);
        }
        if self.settings.addresses {
            rtypes.extend([rtype::A, rtype::AAAA]);
        }
        Interests {
            always: false,
            rtypes,
            rcodes: Vec::new(),
        }
    }

    fn on_response(&mut self, query: &Query, response: Response) -> ResponseVerdict {
        let mut records = response.records.iter();
        let Some(hit) = records.find_map(|record| self.find_in_record(record)) else {
            return ResponseVerdict::Keep;
        };
        if self.is_excepted(&query.name) || !self.settings.tags.are_set() {
            return ResponseVerdict::Keep;
        }
        match self.block(query, &hit) {
            Verdict::Refuse(refusal) => ResponseVerdict::Refuse(refusal),
            Verdict::Answer(response) => ResponseVerdict::Replace(response),
            _ => ResponseVerdict::Drop,
        }
    }
}

export_policy!(Blocklist, responses);

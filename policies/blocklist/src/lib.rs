//! `builtin:blocklist`: stops the names in its lists, and the names that are aliases of them.

use namegate_policy::host::{self, List, Listing};
use namegate_policy::{
    Action, Interests, Policy, Query, ResourceRecord, Response, ResponsePolicy, ResponseVerdict,
    Verdict, Zones, export_policy, rtype,
};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    /// Zones to block, beside those in the lists.
    names: Zones,
    /// Zones that are never blocked.
    except: Zones,
    /// The lists that hold exceptions. Every other list blocks.
    allow: Vec<String>,
    action: Action,
    /// Also block a reply whose CNAME leads to a blocked name.
    cnames: bool,
    /// Also block a reply with an address that a list holds.
    addresses: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            names: Zones::default(),
            except: Zones::default(),
            allow: Vec::new(),
            action: Action::Nxdomain,
            cnames: true,
            addresses: false,
        }
    }
}

struct Blocklist {
    settings: Settings,
    blocking: Vec<List>,
    allowing: Vec<List>,
}

impl Blocklist {
    fn is_blocked(&self, name: &str) -> bool {
        let is_listed = self.settings.names.cover(name)
            || self
                .blocking
                .iter()
                .any(|list| list.lookup(name) == Listing::Listed);
        is_listed && !self.is_excepted(name)
    }

    fn is_excepted(&self, name: &str) -> bool {
        self.settings.except.cover(name)
            || self
                .allowing
                .iter()
                .any(|list| list.lookup(name) != Listing::Absent)
            || self
                .blocking
                .iter()
                .any(|list| list.lookup(name) == Listing::Excepted)
    }

    fn leads_to_blocked(&self, record: &ResourceRecord) -> bool {
        if let Some(address) = record.address() {
            return self.settings.addresses
                && self.blocking.iter().any(|list| list.has_address(address));
        }
        self.settings.cnames
            && record.rtype == rtype::CNAME
            && record.target().is_some_and(|name| self.is_blocked(&name))
    }

    fn block(&self) -> Verdict {
        host::metric_add("blocked", 1);
        self.settings.action.verdict("on a blocklist")
    }
}

impl Policy for Blocklist {
    type Settings = Settings;

    fn new(settings: Settings) -> Result<Self, String> {
        let allowing = settings
            .allow
            .iter()
            .map(|name| List::named(name))
            .collect::<Result<_, _>>()?;
        let blocking: Vec<List> = List::all()
            .into_iter()
            .filter(|list| !settings.allow.contains(&list.name))
            .collect();
        if blocking.is_empty() && settings.names.is_empty() {
            return Err("it has nothing to block; give it `names`, or add \
                 lists = { ads = \"FILE\" } to the policy"
                .into());
        }
        if settings.action == Action::Truncate {
            return Err("truncate blocks nothing; use nxdomain, refuse, servfail or drop".into());
        }
        Ok(Self {
            settings,
            blocking,
            allowing,
        })
    }

    fn on_query(&mut self, query: &Query) -> Verdict {
        if self.is_blocked(&query.name) {
            self.block()
        } else {
            Verdict::Pass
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
        let leads_to_blocked = response.records.iter().any(|it| self.leads_to_blocked(it));
        if !leads_to_blocked || self.is_excepted(&query.name) {
            return ResponseVerdict::Keep;
        }
        match self.block() {
            Verdict::Refuse(refusal) => ResponseVerdict::Refuse(refusal),
            _ => ResponseVerdict::Drop,
        }
    }
}

export_policy!(Blocklist, responses);

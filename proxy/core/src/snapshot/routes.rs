//! Finds the route of a name among one tenant's.

use hashbrown::HashMap;

use crate::ids::PoolSlot;
use crate::name::{self, Name};
use crate::net::Prefix;
use crate::rules::reverse::{ReverseName, key_as_prefix, zone_labels};
use crate::rules::{Action, ConfigName, Route, Tenant};

const ROOT: &[u8] = &[0];

#[derive(Clone, Copy)]
pub struct CompiledRoute {
    /// Its place in the tenant's `routes`.
    pub index: u32,
    pub target: RouteTarget,
}

#[derive(Clone, Copy)]
pub enum RouteTarget {
    Pool(PoolSlot),
    Action(Action),
}

pub(super) struct RouteTable {
    /// Every key but the root, as the name that it spells. Prefixes are here too.
    zones: HashMap<Name, CompiledRoute>,
    /// Most queries take it, so it needs no look-up.
    root: Option<CompiledRoute>,
    /// Bit `n % 64` is set if some zone is `n` bytes long, which spares most look-ups.
    zone_lengths: u64,
    /// `None` for the many tenants that write no prefix.
    prefixes: Option<Box<PrefixTable>>,
}

impl RouteTable {
    pub fn new(tenant: &Tenant, slot_of: impl Fn(&ConfigName) -> PoolSlot) -> Self {
        let mut zones = HashMap::with_capacity(tenant.routes.len());
        let mut zone_lengths = 0;
        let mut root = None;
        for (index, (zone, route)) in (0..).zip(&tenant.routes) {
            let target = match route {
                Route::Pool(pool) | Route::WithFallback { pool, .. } => {
                    RouteTarget::Pool(slot_of(pool))
                }
                Route::Action { action } => RouteTarget::Action(*action),
            };
            let route = CompiledRoute { index, target };
            if zone.wire() == ROOT {
                root = Some(route);
            } else {
                zones.insert(zone.clone(), route);
                zone_lengths |= 1 << (zone.wire().len() % 64);
            }
        }
        let mut prefixes: Option<Box<PrefixTable>> = None;
        for (prefix, index) in &tenant.reverse_routes {
            let (key, _) = &tenant.routes[*index as usize];
            if key_as_prefix(key).is_some() {
                prefixes.get_or_insert_default().insert(*prefix, zones[key]);
            }
        }
        Self {
            zones,
            root,
            zone_lengths,
            prefixes,
        }
    }

    /// `name` is in lower-cased wire form.
    pub fn find(&self, name: &[u8]) -> Option<CompiledRoute> {
        let by_zone = name::suffixes(name)
            .filter(|suffix| self.zone_lengths >> (suffix.len() % 64) & 1 != 0)
            .find_map(|suffix| Some((suffix, *self.zones.get(suffix)?)))
            .or_else(|| Some((ROOT, self.root?)));
        let Some((prefix, by_prefix)) = self.prefixes.as_ref().and_then(|it| it.find(name)) else {
            return by_zone.map(|(_, route)| route);
        };
        // A zone that is as long as the prefix's own zones holds no more names than the prefix.
        match by_zone {
            Some((zone, route)) if name::labels(zone).count() >= zone_labels(prefix) => Some(route),
            _ => Some(by_prefix),
        }
    }
}

/// A prefix is one entry here, though it may stand for as many as 128 zones.
#[derive(Default)]
struct PrefixTable {
    routes: HashMap<Prefix, CompiledRoute>,
    /// The lengths that occur, in either family. Sorted.
    lengths: Vec<u8>,
}

impl PrefixTable {
    fn insert(&mut self, prefix: Prefix, route: CompiledRoute) {
        self.routes.insert(prefix, route);
        if let Err(place) = self.lengths.binary_search(&prefix.length()) {
            self.lengths.insert(place, prefix.length());
        }
    }

    /// The longest prefix that has `name` in one of its reverse zones.
    fn find(&self, name: &[u8]) -> Option<(Prefix, CompiledRoute)> {
        let asked = ReverseName::parse(name)?.prefix;
        let lengths = self.lengths.iter().rev();
        lengths
            .filter(|length| **length <= asked.length())
            .find_map(|length| {
                let prefix = Prefix::containing(asked.first(), *length);
                Some((prefix, *self.routes.get(&prefix)?))
            })
    }
}

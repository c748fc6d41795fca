//! Writes the gates, in space that was set aside so that a full disk cannot refuse them.

use std::io;

use super::{Disk, GATES, SPARE_GATES, Store};
use crate::rules::RuleSet;
use crate::state::file_header::add_header;
use crate::state::gates::GateTable;

const LEAST_SPACE: usize = 32 << 10;
/// Padding is hashed and written with every gate, so space beyond this is in [`RESERVES`].
const MOST_PADDING: usize = 1 << 20;
/// Empty space, which becomes `gates` and its spare if they must grow on a full disk.
const RESERVES: [&str; 2] = ["gates.reserve-1", "gates.reserve-2"];
const MAX_HEADER_BYTES: usize = 256;

impl<D: Disk> Store<D> {
    pub(in crate::state) fn save_gates(&mut self, gates: &GateTable) -> io::Result<()> {
        let written = self.write_gates(gates, self.gate_space);
        if written.is_ok() || gates.to_lines().len() <= self.gate_space {
            return written;
        }
        // Narrowing a prefix can take dozens of gates. Until they fit, a crash gates too much, not
        // too little.
        let coarse = gates.by_whole_tenants();
        if self.move_into_reserves(&coarse).is_ok() && gates.to_lines().len() <= self.gate_space {
            return self.write_gates(gates, self.gate_space);
        }
        let _ = self.write_gates(&coarse, self.gate_space);
        written
    }

    /// Sets aside the space to gate all of `rules`, beside the gates that there are.
    pub(in crate::state) fn reserve_gate_space(
        &mut self,
        gates: &GateTable,
        rules: &RuleSet,
    ) -> io::Result<()> {
        let with_margin = |bytes: usize| (bytes + bytes / 4).next_multiple_of(4096);
        let in_use = gates.to_lines().len();
        let for_rules = space_to_gate(rules);
        let needed = (in_use + for_rules.min(MOST_PADDING)).max(LEAST_SPACE);
        if needed > self.gate_space || self.gate_space > 2 * (needed + MOST_PADDING) {
            let space = with_margin(needed);
            self.gate_space = self.gate_space.min(space);
            // Twice, since each write sizes one of the two files.
            self.write_gates(gates, space)?;
            self.write_gates(gates, space)?;
            self.gate_space = space;
        }
        if for_rules > MOST_PADDING && in_use + for_rules > self.reserved {
            let space = with_margin(in_use + for_rules);
            for name in RESERVES {
                self.making_room(|disk| disk.allocate(name, space + MAX_HEADER_BYTES))?;
            }
            self.reserved = space;
        }
        Ok(())
    }

    fn move_into_reserves(&mut self, gates: &GateTable) -> io::Result<()> {
        let mut least = usize::MAX;
        for name in RESERVES {
            let reserve = self.disk.read(name)?.ok_or(io::ErrorKind::NotFound)?;
            let space = reserve.len().saturating_sub(MAX_HEADER_BYTES);
            self.reserved = 0;
            self.disk.swap(name, SPARE_GATES)?;
            self.disk.remove(name)?;
            self.write_gates(gates, space)?;
            least = least.min(space);
        }
        self.gate_space = least;
        Ok(())
    }

    fn write_gates(&mut self, gates: &GateTable, space: usize) -> io::Result<()> {
        let mut payload = gates.to_lines();
        payload.resize(payload.len().max(space), b' ');
        // Until the last change of places is durable, the spare may be the gates.
        self.disk.sync_names()?;
        self.write_making_room(SPARE_GATES, &add_header("gates", &payload))?;
        self.disk.sync(SPARE_GATES)?;
        self.disk.swap(SPARE_GATES, GATES)?;
        self.disk.sync_names()
    }
}

fn space_to_gate(rules: &RuleSet) -> usize {
    let each = rules.tenants.iter().map(|(name, tenant)| {
        let per_gate = 128 + name.len() + tenant.id.as_ref().map_or(0, |id| id.len());
        let fallbacks = tenant
            .routes
            .iter()
            .filter_map(|(_, route)| route.fallback());
        let pools = tenant.pools.len() + fallbacks.count();
        per_gate * (1 + tenant.addresses.len() + 2 * tenant.routes.len() + pools)
    });
    each.sum()
}

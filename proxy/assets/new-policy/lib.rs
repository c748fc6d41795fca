use namegate_policy::{Policy, Query, Verdict, Zones, export_policy, host, rcode};
use serde::Deserialize;

/// Its fields are the policy's `settings`. A key that is not here rejects the apply.
#[derive(Default, Deserialize)]
#[serde(default)]
struct MyPolicy {
    blocked: Zones,
}

impl Policy for MyPolicy {
    type Settings = Self;

    fn new(settings: Self) -> Result<Self, String> {
        Ok(settings)
    }

    fn on_query(&mut self, query: &Query) -> Verdict {
        if self.blocked.cover(&query.name) {
            host::log(&format!("blocked {} for {}", query.name, host::tenant()));
            return Verdict::refuse(rcode::NXDOMAIN, "blocked here");
        }
        Verdict::Pass
    }
}

export_policy!(MyPolicy);

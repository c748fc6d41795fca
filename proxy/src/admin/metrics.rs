//! `/metrics`. Workers count in their own memory; a scrape adds them up and hands the totals to
//! the exporter.

use std::cell::Cell;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use metrics::{Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::formatting::{
    write_help_line, write_metric_line, write_type_line,
};
use metrics_exporter_prometheus::{LabelSet, PrometheusBuilder, PrometheusRecorder};
use namegate_core::client::Transport;
use namegate_core::keyword::Keyword;
use namegate_core::outcome::{Outcome, Reason};
use namegate_core::snapshot::{Liveness, Snapshot};
use namegate_core::state::ApplyOutcome;
use namegate_core::stats::{
    BACKEND_BUCKETS_MICROS, BackendRcode, COUNTED_RCODES, CacheEvent, Close, Counter,
    LATENCY_BUCKETS_MICROS, Retry,
};
use namegate_core::verdict::{FailureKind, VerdictKind};
use namegate_core::wire::{rcode, rcode_text};

use super::AdminState;
use crate::fleet::NodeHandle;
use crate::worker::{RejectReason, WorkerHandle};
use crate::{clock, sys};

/// The default stays under this, however many tenants, pools, backends and policies there are.
const MAX_SERIES: usize = 1000;
const MAX_CERTIFICATES: usize = 10;
const MAX_POOLS: usize = 100;
const MAX_BACKENDS: usize = 100;
const MAX_SET_ASIDE: usize = 20;
const MAX_POLICY_SERIES: usize = 200;
/// Of those that ask for series of their own.
const MAX_TENANTS: usize = 200;

type Labels<'a> = &'a [(&'static str, &'a dyn ToString)];

struct Scrape<'a> {
    state: &'a AdminState,
    recorder: PrometheusRecorder,
    /// How many there are so far.
    series: Cell<usize>,
}

struct Histogram {
    label: String,
    /// Not cumulative. The last holds all that is slower than every bound.
    buckets: Vec<u64>,
    nanos: u64,
}

pub fn render(state: &AdminState) -> String {
    let scrape = Scrape {
        state,
        recorder: PrometheusBuilder::new().build_recorder(),
        series: Cell::new(0),
    };
    let snapshot = state.rules.load_full();
    let mut transports: Vec<Transport> = state
        .sockets
        .listeners
        .iter()
        .map(|it| it.transport)
        .collect();
    transports.sort_unstable();
    transports.dedup();
    scrape.clients(&transports);
    scrape.responses();
    scrape.query_logs();
    scrape.certificates();
    scrape.rules(&snapshot);
    scrape.fleet();
    scrape.backends(&snapshot);
    scrape.pools(&snapshot);
    scrape.set_aside(&snapshot);
    scrape.cache(&snapshot);
    let histograms = scrape.latency(&transports) + &scrape.backend_traffic(&snapshot);
    // These two take what room is left. Tenants' own series are beyond the cap.
    scrape.policies(&snapshot);
    scrape.backend_health(&snapshot);
    scrape.tenants(&snapshot);
    scrape.recorder.handle().render() + &histograms
}

fn key(name: &'static str, labels: Labels<'_>) -> Key {
    Key::from_parts(
        name,
        labels
            .iter()
            .map(|(label, value)| Label::new(*label, value.to_string()))
            .collect::<Vec<_>>(),
    )
}

impl Scrape<'_> {
    const METADATA: Metadata<'static> = Metadata::new("namegate", Level::INFO, None);

    fn counter(&self, name: &'static str, help: &'static str, labels: Labels<'_>, value: u64) {
        self.series.update(|count| count + 1);
        self.recorder
            .describe_counter(name.into(), None, help.into());
        self.recorder
            .register_counter(&key(name, labels), &Self::METADATA)
            .increment(value);
    }

    fn gauge(&self, name: &'static str, help: &'static str, labels: Labels<'_>, value: f64) {
        self.series.update(|count| count + 1);
        self.recorder.describe_gauge(name.into(), None, help.into());
        self.recorder
            .register_gauge(&key(name, labels), &Self::METADATA)
            .set(value);
    }

    /// How many more series fit under the cap.
    fn room(&self) -> usize {
        (MAX_SERIES - 1).saturating_sub(self.series.get())
    }

    fn total(&self, counter: impl Fn(&WorkerHandle) -> &Counter) -> u64 {
        self.state
            .workers
            .handles()
            .iter()
            .map(|worker| counter(worker).get())
            .sum()
    }

    /// One series for each value of a keyword.
    fn counter_by<K: Keyword>(
        &self,
        name: &'static str,
        help: &'static str,
        label: &'static str,
        counters: impl Fn(&WorkerHandle) -> &[Counter],
    ) {
        for (index, value) in K::ALL.iter().enumerate() {
            self.counter(
                name,
                help,
                &[(label, &value.as_str())],
                self.total(|worker| &counters(worker)[index]),
            );
        }
    }

    fn clients(&self, transports: &[Transport]) {
        for &transport in transports {
            for &reason in Reason::ALL {
                let labels: Labels<'_> = &[
                    ("transport", &transport),
                    ("outcome", &reason.outcome()),
                    ("reason", &reason),
                ];
                let count =
                    self.total(|worker| &worker.stats.queries[transport as usize][reason as usize]);
                self.counter(
                    "namegate_queries_total",
                    "Client queries, each counted once, by how they ended.",
                    labels,
                    count,
                );
            }
            if transport != Transport::Udp {
                let count = self.total(|worker| &worker.listeners.accepted[transport as usize]);
                self.counter(
                    "namegate_client_connections_accepted_total",
                    "Client connections accepted.",
                    &[("transport", &transport)],
                    count,
                );
            }
        }
        self.counter_by::<RejectReason>(
            "namegate_clients_shed_total",
            "Client connections and datagrams turned away or cut off.",
            "reason",
            |it| &it.listeners.rejected,
        );
        let open = self.state.permits.open_connections();
        self.gauge(
            "namegate_client_connections",
            "Client connections that are open.",
            &[],
            open as f64,
        );
        self.gauge(
            "namegate_unsent_bytes",
            "Memory that counts against `limits.unsent_mb`.",
            &[],
            self.state.permits.unsent_bytes() as f64,
        );
        self.gauge(
            "namegate_queries_in_flight",
            "Queries that wait for a backend.",
            &[],
            self.total(|it| &it.stats.in_flight) as f64,
        );
        let sockets = self
            .state
            .sockets
            .listeners
            .iter()
            .filter(|it| it.transport.is_datagram());
        let dropped = sockets
            .flat_map(|listener| &listener.sockets)
            .map(|socket| sys::kernel_drops(socket.as_fd()))
            .sum();
        self.counter(
            "namegate_kernel_drops_total",
            "Datagrams that the kernel dropped because a listener's buffer was full.",
            &[],
            dropped,
        );
        self.counter(
            "namegate_unsent_replies_total",
            "UDP replies that the kernel refused.",
            &[],
            self.total(|it| &it.listeners.unsent_datagrams),
        );
    }

    fn responses(&self) {
        for code in 0..=COUNTED_RCODES {
            let count: u64 = (0..Outcome::ALL.len())
                .map(|outcome| self.total(|worker| &worker.stats.responses[outcome][code]))
                .sum();
            if count == 0 && code > usize::from(rcode::REFUSED) {
                continue;
            }
            let label = match code {
                COUNTED_RCODES => "other".into(),
                _ => rcode_text(code as u16),
            };
            self.counter(
                "namegate_responses_total",
                "Replies to clients, by response code.",
                &[("rcode", &label)],
                count,
            );
        }
        self.counter(
            "namegate_optional_pool_failures_total",
            "Queries that failed because a pool with `required = false` did.",
            &[],
            self.total(|it| &it.stats.optional_pool_failures),
        );
    }

    fn query_logs(&self) {
        let logs = &self.state.query_logs;
        for (queue, name, help) in [
            (
                logs.json_queue(),
                "namegate_query_log_entries_total",
                "Queries chosen for the query log.",
            ),
            (
                logs.dnstap_queue(),
                "namegate_dnstap_queries_total",
                "Queries chosen for dnstap.",
            ),
        ] {
            let Some(queue) = queue else {
                continue;
            };
            for (result, count) in [("written", &queue.written), ("dropped", &queue.dropped)] {
                self.counter(name, help, &[("result", &result)], count.load(Relaxed));
            }
        }
    }

    fn certificates(&self) {
        let Some(certificates) = &self.state.certificates else {
            return;
        };
        for (expiry, file) in certificates.expiries().into_iter().take(MAX_CERTIFICATES) {
            let since_1970 = expiry.duration_since(SystemTime::UNIX_EPOCH);
            self.gauge(
                "namegate_certificate_expiry_timestamp_seconds",
                "When a certificate that is in service expires.",
                &[("certificate", &file.display())],
                since_1970.unwrap_or_default().as_secs_f64(),
            );
        }
        self.gauge(
            "namegate_certificate_reload_failed",
            "Whether the last reload failed, so that the old certificates serve.",
            &[],
            certificates.has_reload_failed().into(),
        );
    }

    fn rules(&self, snapshot: &Snapshot) {
        let health = &self.state.health;
        let summary = self.state.control.summary();
        self.gauge(
            "namegate_build_info",
            "The version of namegate.",
            &[("version", &env!("CARGO_PKG_VERSION"))],
            1.0,
        );
        self.gauge(
            "namegate_serving",
            "Whether /servingz is 200.",
            &[],
            health.serving().ok.into(),
        );
        self.gauge(
            "namegate_ready",
            "Whether /readyz is 200.",
            &[],
            health.ready().ok.into(),
        );
        self.gauge(
            "namegate_rules_version",
            "The version of the rules in service.",
            &[],
            snapshot.version as f64,
        );
        if let Some(digest) = snapshot.digest {
            self.gauge(
                "namegate_rules_info",
                "The digest of the rules in service.",
                &[("digest", &digest)],
                1.0,
            );
        }
        if let Some(since_1970) = summary
            .applied_at
            .and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok())
        {
            self.gauge(
                "namegate_rules_applied_timestamp_seconds",
                "When this process last applied a change.",
                &[],
                since_1970.as_secs_f64(),
            );
        }
        for &outcome in ApplyOutcome::ALL {
            self.counter(
                "namegate_applies_total",
                "Applies, retries included.",
                &[("outcome", &outcome)],
                summary.outcomes[outcome as usize],
            );
        }
        self.gauge(
            "namegate_last_apply_failed",
            "Whether the last whole rule set ended as neither applied nor unchanged.",
            &[],
            summary.failed_rule_set.is_some().into(),
        );
        self.counter(
            "namegate_patches_failed_total",
            "Changes to only some tenants or pools that failed, retries included.",
            &[],
            summary.failed_patches,
        );
        self.gauge(
            "namegate_state_saved",
            "Whether the disk holds all that serves, gates included.",
            &[],
            summary.is_saved.into(),
        );
        self.gauge(
            "namegate_tenants",
            "Tenants in service.",
            &[],
            snapshot.rules.tenants.len() as f64,
        );
        let by_apply = snapshot
            .gates
            .values()
            .filter(|gated| !gated.withdrawn.is_empty())
            .count();
        let by_hand = snapshot.gates.values().filter(|it| it.by_hand).count();
        for (by, count) in [("apply", by_apply), ("hand", by_hand)] {
            self.gauge(
                "namegate_gated_tenants",
                "Tenants with a gate, by what set it.",
                &[("by", &by)],
                count as f64,
            );
        }
        let statm = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
        if let Some(pages) = statm
            .split(' ')
            .nth(1)
            .and_then(|pages| pages.parse::<usize>().ok())
        {
            self.gauge(
                "namegate_resident_memory_bytes",
                "The process's resident memory.",
                &[],
                (pages * rustix::param::page_size()) as f64,
            );
        }
    }

    fn fleet(&self) {
        let Some(member) = self.state.fleet.as_ref().map(NodeHandle::status) else {
            return;
        };
        self.gauge(
            "namegate_fleet_info",
            "The fleet that this node belongs to.",
            &[("fleet", &member.name)],
            1.0,
        );
        for (name, help, holds) in [
            (
                "namegate_fleet_connected",
                "Whether the broker stores this node's reports, and gives it the head.",
                member.connected,
            ),
            (
                "namegate_fleet_behind",
                "Whether this node has taken a head whose rules it does not serve.",
                member.behind,
            ),
            (
                "namegate_fleet_canary",
                "Whether this node is a canary.",
                member.canary,
            ),
            (
                "namegate_fleet_head_refused",
                "Whether the broker holds a head that this node will not take.",
                member.head_refused,
            ),
        ] {
            self.gauge(name, help, &[], holds.into());
        }
        for (direction, bytes) in [
            ("received", member.received_bytes),
            ("sent", member.sent_bytes),
        ] {
            self.counter(
                "namegate_fleet_bytes_total",
                "Traffic with the broker.",
                &[("direction", &direction)],
                bytes,
            );
        }
    }

    fn backends(&self, snapshot: &Snapshot) {
        self.counter(
            "namegate_backend_queries_total",
            "Queries sent to backends, retries and pool probes included.",
            &[],
            self.total(|it| &it.stats.backend_queries),
        );
        let discarded = self.total(|it| &it.stats.discarded_replies);
        self.counter(
            "namegate_backend_discarded_replies_total",
            "Replies that were malformed or matched no query.",
            &[],
            discarded,
        );
        self.counter_by::<Retry>(
            "namegate_backend_retries_total",
            "Queries sent again, or held back by the retry budget.",
            "reason",
            |it| &it.stats.retries,
        );
        self.counter(
            "namegate_backend_connections_opened_total",
            "Backend connections opened.",
            &[],
            self.total(|it| &it.stats.opened),
        );
        self.counter_by::<Close>(
            "namegate_backend_connections_closed_total",
            "Backend connections closed.",
            "reason",
            |it| &it.stats.closed,
        );
        let down = snapshot
            .backends
            .iter()
            .filter(|it| it.backend.liveness().is_down())
            .count();
        self.gauge(
            "namegate_backends_down",
            "Backends that fail their health check, whether or not they have series of their own.",
            &[],
            down as f64,
        );
    }

    /// Gives the histogram's text.
    fn backend_traffic(&self, snapshot: &Snapshot) -> String {
        let mut histograms = Vec::new();
        for (backend, totals) in self.state.traffic.series(snapshot) {
            for (rcode, count) in BackendRcode::ALL.iter().zip(totals.responses) {
                self.counter(
                    "namegate_backend_responses_total",
                    "A backend's replies, by response code.",
                    &[("backend", &backend), ("rcode", rcode)],
                    count,
                );
            }
            self.counter(
                "namegate_backend_unanswered_total",
                "Queries that a backend had not answered when their retry was due, or whose \
                 connection failed.",
                &[("backend", &backend)],
                totals.unanswered,
            );
            histograms.push(Histogram {
                label: backend,
                buckets: totals.buckets.into(),
                nanos: totals.nanos,
            });
        }
        self.histograms(
            "namegate_backend_response_duration_seconds",
            "The time from sending a backend a query to its reply.",
            "backend",
            &BACKEND_BUCKETS_MICROS,
            &histograms,
        )
    }

    fn backend_health(&self, snapshot: &Snapshot) {
        let first = snapshot.backends.iter().take(MAX_BACKENDS);
        let mut backends = Vec::from_iter(first.map(|it| &it.backend));
        // Not all may fit, so those that are down come first.
        backends.sort_by_cached_key(|backend| !backend.liveness().is_down());
        for backend in backends.into_iter().take(self.room() / 2) {
            let labels: Labels<'_> = &[
                ("backend", &backend.key.name()),
                ("transport", &backend.key.transport),
            ];
            self.gauge(
                "namegate_backend_up",
                "Whether a backend passes its health check.",
                labels,
                (backend.liveness() == Liveness::Alive).into(),
            );
            self.gauge(
                "namegate_backend_connections",
                "Connections open to a backend.",
                labels,
                backend.open_connections().into(),
            );
        }
    }

    fn pools(&self, snapshot: &Snapshot) {
        for (name, pool) in snapshot.rules.pools.iter().take(MAX_POOLS) {
            let is_ready = self.state.health.read(|readiness| {
                let pool = readiness.pool(name);
                pool.is_some_and(|pool| pool.verification().is_ready())
            });
            self.gauge(
                "namegate_pool_ready",
                "Whether a pool is verified, or alive with nothing to verify.",
                &[("pool", name)],
                is_ready.into(),
            );
            if !pool.required {
                self.gauge(
                    "namegate_pool_optional",
                    "Is 1 for a pool with `required = false`. Other pools have no series.",
                    &[("pool", name)],
                    1.0,
                );
            }
        }
    }

    /// Those that are set aside get their series first, and others fill the rest.
    fn set_aside(&self, snapshot: &Snapshot) {
        let mut set_aside = Vec::new();
        let mut others = Vec::new();
        for pool in snapshot.pools.iter() {
            let ejections = pool.outliers.ejections(clock::now());
            for (position, weighted) in pool.backends.iter().enumerate() {
                let member = (&pool.name, &weighted.backend.key);
                if ejections.iter().any(|it| it.position == position) {
                    set_aside.push(member);
                } else {
                    others.push(member);
                }
            }
        }
        for member in set_aside.iter().chain(&others).take(MAX_SET_ASIDE) {
            let (pool, backend) = member;
            self.gauge(
                "namegate_backend_set_aside",
                "Whether a pool keeps some tenant's queries away from a backend.",
                &[("pool", pool), ("backend", &backend.name())],
                set_aside.contains(member).into(),
            );
        }
    }

    fn cache(&self, snapshot: &Snapshot) {
        self.counter_by::<CacheEvent>(
            "namegate_cache_lookups_total",
            "What the cache did for queries to caching pools.",
            "result",
            |it| &it.stats.cache,
        );
        let mut entries = 0;
        let mut bytes = 0;
        for tenant in snapshot.tenants.iter() {
            let (its_entries, its_bytes) = tenant.state.cache.size();
            entries += its_entries;
            bytes += its_bytes;
        }
        self.gauge(
            "namegate_cache_entries",
            "Entries in the cache.",
            &[],
            entries as f64,
        );
        self.gauge(
            "namegate_cache_bytes",
            "Memory that the cache holds.",
            &[],
            bytes as f64,
        );
    }

    fn tenants(&self, snapshot: &Snapshot) {
        for tenant in snapshot
            .tenants
            .iter()
            .filter(|tenant| tenant.config.metrics)
            .take(MAX_TENANTS)
        {
            for (outcome, count) in Outcome::ALL.iter().zip(&tenant.state.queries) {
                let help = "Queries of the tenants that set `metrics = true`.";
                self.counter(
                    "namegate_tenant_queries_total",
                    help,
                    &[("tenant", &tenant.name), ("outcome", outcome)],
                    count.load(Relaxed),
                );
            }
        }
    }

    fn policies(&self, snapshot: &Snapshot) {
        self.gauge(
            "namegate_policy_instances",
            "Running policy instances.",
            &[],
            self.total(|it| &it.listeners.policy_instances) as f64,
        );
        let own = snapshot
            .tenants
            .iter()
            .flat_map(|tenant| &tenant.chain)
            .filter(|policy| policy.owner.is_some());
        let mut room = MAX_POLICY_SERIES.min(self.room());
        for policy in snapshot.platform.iter().chain(own) {
            let mut series = |name, help, label, value: &dyn ToString, count: u64| {
                if count > 0 && room > 0 {
                    room -= 1;
                    self.counter(
                        name,
                        help,
                        &[
                            ("tenant", &policy.owner.as_deref().unwrap_or("")),
                            ("policy", &policy.config.name),
                            (label, value),
                        ],
                        count,
                    );
                }
            };
            for (kind, count) in FailureKind::ALL.iter().zip(&policy.stats.failures) {
                series(
                    "namegate_policy_failures_total",
                    "Calls of a policy that failed or were withheld.",
                    "kind",
                    kind,
                    count.load(Relaxed),
                );
            }
            for (verdict, count) in VerdictKind::ALL.iter().zip(&policy.stats.shadow_verdicts) {
                series(
                    "namegate_policy_shadow_verdicts_total",
                    "What a policy in shadow mode would have done.",
                    "verdict",
                    verdict,
                    count.load(Relaxed),
                );
            }
            for (event, count) in policy.stats.own() {
                series(
                    "namegate_policy_events_total",
                    "What a policy counts for itself.",
                    "event",
                    &event,
                    count,
                );
            }
        }
    }

    fn latency(&self, transports: &[Transport]) -> String {
        let histogram = |&transport: &Transport| {
            let at = transport as usize;
            let buckets = (0..=LATENCY_BUCKETS_MICROS.len())
                .map(|bucket| self.total(|worker| &worker.stats.latency[at].buckets[bucket]));
            Histogram {
                label: transport.to_string(),
                buckets: buckets.collect(),
                nanos: self.total(|worker| &worker.stats.latency[at].nanos),
            }
        };
        self.histograms(
            "namegate_query_duration_seconds",
            "The time from reading a query to queueing its reply.",
            "transport",
            &LATENCY_BUCKETS_MICROS,
            &Vec::from_iter(transports.iter().map(histogram)),
        )
    }

    /// The exporter's histograms take one sample at a time, so these finished buckets use only its
    /// formatting.
    fn histograms(
        &self,
        name: &'static str,
        help: &str,
        label: &'static str,
        bounds_micros: &[u64],
        histograms: &[Histogram],
    ) -> String {
        let mut text = String::new();
        if histograms.is_empty() {
            return text;
        }
        write_help_line(&mut text, name, None, None, help);
        write_type_line(&mut text, name, None, None, "histogram");
        for histogram in histograms {
            let key = key(name, &[(label, &histogram.label)]);
            let labels = LabelSet::from_key_and_global(&key, &Default::default());
            let mut line = |suffix, bound: Option<String>, value: String| {
                self.series.update(|count| count + 1);
                let bound = bound.map(|bound| ("le", bound));
                write_metric_line(&mut text, name, Some(suffix), &labels, bound, value, None);
            };
            let bounds = bounds_micros
                .iter()
                .map(|micros| (*micros as f64 / 1e6).to_string())
                .chain(["+Inf".into()]);
            let mut count = 0;
            for (bound, in_bucket) in bounds.zip(&histogram.buckets) {
                count += in_bucket;
                line("bucket", Some(bound), count.to_string());
            }
            line("sum", None, (histogram.nanos as f64 / 1e9).to_string());
            line("count", None, count.to_string());
        }
        text
    }
}

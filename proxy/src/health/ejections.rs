//! Logs the backends that a pool sets aside and takes back. Workers decide that, and never log it.

use namegate_core::outliers::Ejection;
use namegate_core::snapshot::CompiledPool;

use crate::clock;

/// For one compiled pool, since an [`Ejection`] names its backend by position.
#[derive(Default)]
pub(super) struct EjectionLog {
    logged: Vec<Ejection>,
}

impl EjectionLog {
    pub fn update(&mut self, pool: &CompiledPool) {
        let name = |it: &Ejection| pool.backends[it.position].backend.key.name();
        let current = pool.outliers.ejections(clock::now());
        for ejection in &current {
            // A count of tenants that creeps up is no news.
            let is_logged = self.logged.iter().any(|it| {
                it.position == ejection.position
                    && it.is_for_all_tenants == ejection.is_for_all_tenants
            });
            if !is_logged {
                tracing::warn!(
                    pool = %pool.name,
                    backend = %name(ejection),
                    reason = %ejection.fault,
                    all_tenants = ejection.is_for_all_tenants,
                    tenants = ejection.tenants,
                    "backend set aside"
                );
            }
        }
        for earlier in &self.logged {
            if current.iter().all(|it| it.position != earlier.position) {
                let backend = name(earlier);
                tracing::info!(pool = %pool.name, %backend, "backend no longer set aside");
            }
        }
        self.logged = current;
    }
}

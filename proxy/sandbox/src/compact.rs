//! The contract's `compact-calls`: a query as a dozen numbers, and most verdicts as one.

use namegate_core::name;
use namegate_core::policy::PolicyCall;
use namegate_core::rules::ConfigName;
use namegate_core::verdict::Verdict;
use wasmtime::component::{Component, ComponentExportIndex, Instance, TypedFunc};
use wasmtime::{Result, Store, format_err};

use crate::host::HostState;
use crate::query_hook;

const NAME_WORDS: usize = 10;
const PASS: u32 = 0;
const OTHER_VERDICT: u32 = 1;
const FIRST_POOL: u32 = 2;

type OnQuery = TypedFunc<(u32, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64), (u32,)>;

/// Where a component has the three functions.
pub(crate) struct Indices {
    select: ComponentExportIndex,
    on_query: ComponentExportIndex,
    last_verdict: ComponentExportIndex,
}

pub(crate) struct Compact {
    select: TypedFunc<(u32,), ()>,
    on_query: OnQuery,
    last_verdict: TypedFunc<(), (query_hook::Verdict,)>,
}

pub(crate) struct PackedQuery {
    head: u64,
    name: [u8; 8 * NAME_WORDS],
}

impl Indices {
    pub fn new(component: &Component, interface: &str) -> Result<Self> {
        let exports = component.get_export_index(None, interface);
        let find = |function| {
            let index = component.get_export_index(exports.as_ref(), function);
            index.ok_or_else(|| format_err!("{interface} lacks `{function}`"))
        };
        Ok(Self {
            select: find("select")?,
            on_query: find("on-query")?,
            last_verdict: find("last-verdict")?,
        })
    }

    pub fn load(&self, store: &mut Store<HostState>, instance: &Instance) -> Result<Compact> {
        Ok(Compact {
            select: instance.get_typed_func(&mut *store, self.select)?,
            on_query: instance.get_typed_func(&mut *store, self.on_query)?,
            last_verdict: instance.get_typed_func(store, self.last_verdict)?,
        })
    }
}

/// Gives nothing for a name that is long or has escapes.
#[inline]
pub(crate) fn pack(call: &PolicyCall<'_>) -> Option<PackedQuery> {
    let query = &call.query;
    let (name, length) = name::short_text(query.name())?;
    let head = u64::from(query.qtype())
        | u64::from(query.qclass()) << 16
        | u64::from(query.flags()) << 32
        | (call.client.transport as u64) << 48
        | (length as u64) << 56;
    Some(PackedQuery { head, name })
}

/// Makes later calls concern `slot`.
pub(crate) fn select(
    compact: Option<&Compact>,
    store: &mut Store<HostState>,
    slot: usize,
) -> Result<()> {
    if let Some(compact) = compact
        && store.data().slot() != slot
    {
        store.data_mut().select(slot);
        compact.select.call(store, (slot as u32,))?;
    }
    Ok(())
}

impl Compact {
    /// `pools` are those that `configure` listed for `slot`.
    #[inline]
    pub fn on_query(
        &self,
        store: &mut Store<HostState>,
        slot: usize,
        query: PackedQuery,
        pools: &[ConfigName],
    ) -> Result<Verdict> {
        store.data_mut().select(slot);
        let words = query.name.as_chunks().0;
        let [a, b, c, d, e, f, g, h, i, j] =
            std::array::from_fn(|at| u64::from_le_bytes(words[at]));
        let arguments = (slot as u32, query.head, a, b, c, d, e, f, g, h, i, j);
        match self.on_query.call(&mut *store, arguments)?.0 {
            PASS => Ok(Verdict::Pass),
            OTHER_VERDICT => Ok(self.last_verdict.call(store, ())?.0.into()),
            code => match pools.get((code - FIRST_POOL) as usize) {
                Some(pool) => Ok(Verdict::Pool(pool.clone())),
                None => Err(format_err!(
                    "it gave {code}, which stands for no pool that it listed"
                )),
            },
        }
    }
}

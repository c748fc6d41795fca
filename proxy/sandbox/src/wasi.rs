//! The part of WASI 0.2 that language runtimes need: clocks, random numbers, and output, which
//! goes to the log. Nothing here waits, and a handle stands for no state in the host.

use std::sync::LazyLock;
use std::time::Instant;

use namegate_core::diagnostic::printable;
use wasmtime::component::{ComponentType, Linker, LinkerInstance, Lower, Resource, ResourceType};
use wasmtime::{Result, StoreContextMut, bail};

use crate::bindings::namegate::policy::host::Host;
use crate::host::HostState;

const INTERFACES: [&str; 11] = [
    "wasi:cli/stderr",
    "wasi:cli/stdin",
    "wasi:cli/stdout",
    "wasi:clocks/monotonic-clock",
    "wasi:clocks/wall-clock",
    "wasi:io/error",
    "wasi:io/poll",
    "wasi:io/streams",
    "wasi:random/insecure",
    "wasi:random/insecure-seed",
    "wasi:random/random",
];
/// As coarse as the contract's `now-ms`, so that a policy cannot time its neighbours closely.
const TICK_NANOS: u64 = 1_000_000;
/// What one call writes to a stream beyond this is dropped.
const MAX_OUTPUT_BYTES: usize = 4096;
const FUEL_PER_BYTE: usize = 8;

// The numbers of the output streams' handles. Those of other handles mean nothing.
const STDOUT: u32 = 0;
const STDERR: u32 = 1;

type Store<'a> = StoreContextMut<'a, HostState>;

struct Error;
struct Pollable;
struct InputStream;
struct OutputStream;

#[derive(ComponentType, Lower)]
#[component(record)]
struct Datetime {
    seconds: u64,
    nanoseconds: u32,
}

#[derive(ComponentType, Lower)]
#[component(variant)]
enum StreamError {
    #[component(name = "last-operation-failed")]
    #[allow(dead_code, reason = "the type must have this case to link")]
    LastOperationFailed(Resource<Error>),
    #[component(name = "closed")]
    Closed,
}

/// What a function of a stream returns.
type Io<T> = Result<(Result<T, StreamError>,)>;

/// What the running call has written to standard output and to standard error.
#[derive(Default)]
pub(crate) struct Output([Vec<u8>; 2]);

impl Output {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Vec::is_empty)
    }

    /// Standard error as one line. A runtime says there why it is about to trap.
    pub fn take_errors(&mut self) -> Option<String> {
        let bytes = std::mem::take(&mut self.0[STDERR as usize]);
        let text = String::from_utf8_lossy(&bytes);
        let words: Vec<&str> = text.split_whitespace().collect();
        (!words.is_empty()).then(|| printable(&words.join(" ")))
    }

    pub fn take_lines(&mut self, most: usize) -> Vec<String> {
        let streams = std::mem::take(&mut self.0);
        let lines = streams
            .iter()
            .flat_map(|it| it.split(|byte| *byte == b'\n'));
        let lines = lines.filter(|line| !line.is_empty()).take(most);
        lines
            .map(|line| printable(&String::from_utf8_lossy(line)))
            .collect()
    }
}

/// Whether a policy may import this WASI interface, named with its version.
pub fn offers_wasi(import: &str) -> bool {
    import.split_once('@').is_some_and(|(interface, version)| {
        INTERFACES.contains(&interface) && version.starts_with("0.2.")
    })
}

pub(crate) fn add_to_linker(linker: &mut Linker<HostState>) -> Result<()> {
    add_polling(linker)?;
    let mut streams = linker.instance("wasi:io/streams@0.2.0")?;
    add_input(&mut streams)?;
    add_output(&mut streams)?;
    add_standard_streams(linker)?;
    add_clocks(linker)?;
    add_random(linker)
}

fn add_resource<T: 'static>(to: &mut LinkerInstance<'_, HostState>, name: &str) -> Result<()> {
    to.resource(name, ResourceType::host::<T>(), |_, _| Ok(()))
}

fn new_handle<T: 'static>(mut store: Store<'_>, number: u32) -> Result<(Resource<T>,)> {
    // Its drop is a call too.
    store.data_mut().spend(200)?;
    Ok((Resource::new_own(number),))
}

/// Charges one call, and gives `value`.
fn give<T>(mut store: Store<'_>, value: T) -> Result<(T,)> {
    store.data_mut().spend(0)?;
    Ok((value,))
}

/// Everything is ready at once, a timer too. Code that sleeps until a set time runs out of fuel.
fn add_polling(linker: &mut Linker<HostState>) -> Result<()> {
    let mut error = linker.instance("wasi:io/error@0.2.0")?;
    add_resource::<Error>(&mut error, "error")?;
    error.func_wrap(
        "[method]error.to-debug-string",
        |store, _: (Resource<Error>,)| give(store, String::new()),
    )?;

    let mut poll = linker.instance("wasi:io/poll@0.2.0")?;
    add_resource::<Pollable>(&mut poll, "pollable")?;
    poll.func_wrap(
        "[method]pollable.ready",
        |store, _: (Resource<Pollable>,)| give(store, true),
    )?;
    poll.func_wrap(
        "[method]pollable.block",
        |mut store, _: (Resource<Pollable>,)| store.data_mut().spend(0),
    )?;
    poll.func_wrap("poll", |mut store, (all,): (Vec<Resource<Pollable>>,)| {
        store.data_mut().spend(all.len() * 200)?;
        Ok((Vec::from_iter(0..all.len() as u32),))
    })
}

/// Standard input is always at its end.
fn add_input(streams: &mut LinkerInstance<'_, HostState>) -> Result<()> {
    type Input = Resource<InputStream>;
    add_resource::<InputStream>(streams, "input-stream")?;
    for name in ["read", "blocking-read"] {
        streams.func_wrap(
            &format!("[method]input-stream.{name}"),
            |store, _: (Input, u64)| closed::<Vec<u8>>(store),
        )?;
    }
    for name in ["skip", "blocking-skip"] {
        streams.func_wrap(
            &format!("[method]input-stream.{name}"),
            |store, _: (Input, u64)| closed::<u64>(store),
        )?;
    }
    streams.func_wrap("[method]input-stream.subscribe", |store, _: (Input,)| {
        new_handle::<Pollable>(store, 0)
    })
}

fn closed<T>(store: Store<'_>) -> Io<T> {
    give(store, Err(StreamError::Closed))
}

fn add_output(streams: &mut LinkerInstance<'_, HostState>) -> Result<()> {
    type Stream = Resource<OutputStream>;
    let method = |name| format!("[method]output-stream.{name}");
    add_resource::<OutputStream>(streams, "output-stream")?;
    streams.func_wrap(&method("check-write"), |store, _: (Stream,)| -> Io<u64> {
        give(store, Ok(MAX_OUTPUT_BYTES as u64))
    })?;
    for name in ["write", "blocking-write-and-flush"] {
        streams.func_wrap(&method(name), write)?;
    }
    for name in ["flush", "blocking-flush"] {
        streams.func_wrap(&method(name), |store, _: (Stream,)| -> Io<()> {
            give(store, Ok(()))
        })?;
    }
    for name in ["write-zeroes", "blocking-write-zeroes-and-flush"] {
        streams.func_wrap(&method(name), |store, _: (Stream, u64)| -> Io<()> {
            give(store, Ok(()))
        })?;
    }
    for name in ["splice", "blocking-splice"] {
        streams.func_wrap(
            &method(name),
            |store, _: (Stream, Resource<InputStream>, u64)| closed::<u64>(store),
        )?;
    }
    streams.func_wrap(&method("subscribe"), |store, _: (Stream,)| {
        new_handle::<Pollable>(store, 0)
    })
}

fn write(mut store: Store<'_>, (stream, bytes): (Resource<OutputStream>, Vec<u8>)) -> Io<()> {
    let host = store.data_mut();
    let written = &mut host.output.0[stream.rep() as usize];
    let kept = bytes.len().min(MAX_OUTPUT_BYTES - written.len());
    written.extend_from_slice(&bytes[..kept]);
    // What is dropped costs little, so a long line fails no query.
    host.spend(kept * FUEL_PER_BYTE + bytes.len() / 8)?;
    Ok((Ok(()),))
}

fn add_standard_streams(linker: &mut Linker<HostState>) -> Result<()> {
    let mut stdin = linker.instance("wasi:cli/stdin@0.2.0")?;
    stdin.func_wrap("get-stdin", |store, ()| new_handle::<InputStream>(store, 0))?;
    for (name, stream) in [("stdout", STDOUT), ("stderr", STDERR)] {
        let mut interface = linker.instance(&format!("wasi:cli/{name}@0.2.0"))?;
        interface.func_wrap(&format!("get-{name}"), move |store, ()| {
            new_handle::<OutputStream>(store, stream)
        })?;
    }
    Ok(())
}

fn add_clocks(linker: &mut Linker<HostState>) -> Result<()> {
    let datetime = |millis: u64| Datetime {
        seconds: millis / 1000,
        nanoseconds: (millis % 1000 * TICK_NANOS) as u32,
    };
    let mut wall = linker.instance("wasi:clocks/wall-clock@0.2.0")?;
    wall.func_wrap("now", move |mut store, ()| {
        Ok((datetime(store.data_mut().now_ms()?),))
    })?;
    wall.func_wrap("resolution", move |store, ()| give(store, datetime(1)))?;

    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    let mut monotonic = linker.instance("wasi:clocks/monotonic-clock@0.2.0")?;
    monotonic.func_wrap("now", |store: Store<'_>, ()| {
        let passed = store.data().time_passed();
        // Go takes 0 for a broken clock.
        let ticks = passed.unwrap_or_else(|| ORIGIN.elapsed()).as_millis() as u64 + 1;
        give(store, ticks.saturating_mul(TICK_NANOS))
    })?;
    monotonic.func_wrap("resolution", |store, ()| give(store, TICK_NANOS))?;
    for name in ["subscribe-instant", "subscribe-duration"] {
        monotonic.func_wrap(name, |store, _: (u64,)| new_handle::<Pollable>(store, 0))?;
    }
    Ok(())
}

fn add_random(linker: &mut Linker<HostState>) -> Result<()> {
    for (interface, function) in [
        ("random", "get-random"),
        ("insecure", "get-insecure-random"),
    ] {
        let mut random = linker.instance(&format!("wasi:random/{interface}@0.2.0"))?;
        random.func_wrap(&format!("{function}-bytes"), random_bytes)?;
        random.func_wrap(&format!("{function}-u64"), |mut store, ()| {
            Ok((store.data_mut().random()?,))
        })?;
    }
    let mut seed = linker.instance("wasi:random/insecure-seed@0.2.0")?;
    seed.func_wrap("insecure-seed", |store, ()| {
        give(store, rand::random::<(u64, u64)>())
    })
}

fn random_bytes(mut store: Store<'_>, (length,): (u64,)) -> Result<(Vec<u8>,)> {
    if length > crate::TRANSFER_BYTES as u64 {
        bail!("it asked for {length} random bytes at once");
    }
    store.data_mut().spend(length as usize * FUEL_PER_BYTE)?;
    let mut bytes = vec![0; length as usize];
    rand::fill(&mut bytes[..]);
    Ok((bytes,))
}
